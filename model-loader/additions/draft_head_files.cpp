// Finds the file with a model's draft head by its name.
#include <algorithm>
#include <cctype>
#include <optional>
#include <tuple>

#include "additions.hpp"

namespace backplane {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

// The better kinds come first. The last also occurs in the names of models.
constexpr std::string_view head_words[] = {"mtp", "eagle3", "assistant"};

// A head is small and read for each token of a draft, and needs no more than 8 bits.
constexpr std::string_view head_types[] = {"q8", "q4", "f16", "bf16"};

Words words_of(const std::string &name) {
    Words words(1);
    for (const unsigned char letter : name) {
        if (std::isalnum(letter)) {
            words.back() += static_cast<char>(std::tolower(letter));
        } else if (!words.back().empty()) {
            words.emplace_back();
        }
    }
    return words;
}

bool has(const Words &words, std::string_view word) {
    return std::ranges::count(words, word) != 0;
}

// Returns the place in `head_words` of the file's kind, or their count if it is no head. A name
// such as MODEL-MTP-Q8_0.gguf may be a whole model.
size_t kind_of(const fs::path &file, const Words &model_words) {
    const Words words = words_of(file.stem().string());
    const Words folder = words_of(file.parent_path().filename().string());
    const auto names = [&](std::string_view kind) {
        return words.front() == kind || folder == Words{std::string(kind)} ||
               (kind == head_words[2] && has(words, kind) && !has(model_words, kind));
    };
    return std::ranges::find_if(head_words, names) - head_words;
}

// A head's name has no word before its type that the model's name lacks.
bool is_named_after(const Words &words, const Words &model_words) {
    for (const std::string &word : words) {
        if (is_type_word(word)) {
            break;
        }
        if (!has(model_words, word) && std::ranges::count(head_words, word) == 0) {
            return false;
        }
    }
    return true;
}

void list_gguf_files(const fs::path &folder, std::vector<std::string> &files) {
    std::error_code error;
    for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
         entry.increment(error)) {
        if (entry->path().extension() == ".gguf") {
            files.push_back(entry->path().generic_string());
        }
    }
}

} // namespace

bool is_type_word(std::string_view word) {
    const size_t digit = word.find_first_of("0123456789");
    constexpr std::string_view prefixes[] = {"q", "iq", "tq", "f", "bf", "fp", "mxfp", "nvfp"};
    return digit != std::string::npos && std::ranges::count(prefixes, word.substr(0, digit)) != 0;
}

std::string draft_head_for(const std::string &model, std::span<const std::string> files) {
    const Words model_words = words_of(fs::path(model).stem().string());
    if (!model.ends_with(".gguf") || kind_of(model, model_words) != std::size(head_words)) {
        return "";
    }
    std::optional<std::tuple<size_t, ptrdiff_t, std::string>> best;
    for (const std::string &file : files) {
        const size_t kind = kind_of(file, model_words);
        const Words words = words_of(fs::path(file).stem().string());
        if (file.ends_with(".gguf") && kind != std::size(head_words) &&
            is_named_after(words, model_words)) {
            const std::tuple rank(kind, std::ranges::find_first_of(head_types, words) - head_types,
                                  file);
            best = std::min(best.value_or(rank), rank);
        }
    }
    return best ? std::get<std::string>(*best) : "";
}

// In a snapshot of the download cache, the model may lie in a folder for its type.
fs::path find_draft_head(const fs::path &model) {
    std::vector<fs::path> folders = {fs::absolute(model).parent_path()};
    if (const fs::path above = folders[0].parent_path();
        above.parent_path().filename() == "snapshots") {
        folders.push_back(above);
    }
    std::vector<std::string> files;
    for (const fs::path &folder : folders) {
        for (const char *inner : {"", "MTP", "mtp"}) {
            list_gguf_files(folder / inner, files);
        }
    }
    return draft_head_for(model.filename().string(), files);
}

} // namespace backplane
