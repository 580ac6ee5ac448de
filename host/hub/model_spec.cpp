#include "model_spec.hpp"

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#include <fmt/format.h>

#include "additions.hpp"
#include "file_error.hpp"
#include "gguf.hpp"
#include "huggingface/folder.hpp"
#include "huggingface/safetensors.hpp"
#include "words.hpp"

namespace backplane::hub {
namespace {

using Names = std::vector<std::string>;

constexpr std::string_view gguf_ending = ".gguf";

// Where a repository has both, a quantized file is the smaller download and the faster model, so
// these go before the folder. Any other GGUF model comes last.
constexpr const char *default_quants[] = {"q4_k_m", "q8_0", "q4_0"};
constexpr int folder_rank = std::size(default_quants);
constexpr int last_rank = folder_rank + 1;

// These words name the files that lie beside a model: drafters, projectors and importance matrices.
constexpr std::string_view companion_words[] = {"mtp",    "eagle3", "dflash",
                                                "dspark", "mmproj", "imatrix"};
// With these too, other publishers name drafters. They also occur in the names of models.
constexpr std::string_view drafter_words[] = {"assistant", "draft", "eagle"};

// One of these, and then a branch, follows the repository in the URL of a file or a folder.
constexpr std::string_view url_views[] = {"blob", "resolve", "tree"};

// The cache joins owner and name with "--", so neither may hold that.
bool is_valid_name(std::string_view name) {
    const auto is_allowed = [](unsigned char c) {
        return std::isalnum(c) || c == '-' || c == '_' || c == '.';
    };
    return !name.empty() && name.front() != '.' && name.find("--") == std::string_view::npos &&
           std::ranges::all_of(name, is_allowed);
}

struct GgufModel {
    std::string path;   // of the first part that is listed
    std::string stem;   // the path without the part's number and .gguf
    unsigned parts = 0; // 0 for a model that is not split

    Names files() const {
        Names names;
        for (unsigned part = 0; part < parts; ++part) {
            names.push_back(stem + gguf_part_ending(part, parts));
        }
        return parts == 0 ? Names{path} : names;
    }
    Names folders() const {
        Names names = split_list(lower_case(path), '/');
        names.pop_back();
        return names;
    }
    Names words() const {
        std::string name = lower_case(stem.substr(stem.rfind('/') + 1));
        std::ranges::replace_if(name, [](unsigned char c) { return !std::isalnum(c); }, '-');
        return split_list(name, '-');
    }
};

GgufModel parse_gguf_name(const std::string &path) {
    const size_t ending = gguf_part_ending(0, 1).size();
    if (path.size() > ending) {
        GgufModel split{path, path.substr(0, path.size() - ending)};
        unsigned part = 0;
        if (std::sscanf(&path[split.stem.size()], "-%5u-of-%5u", &part, &split.parts) == 2 &&
            part >= 1 && part <= split.parts &&
            path.ends_with(gguf_part_ending(part - 1, split.parts))) {
            return split;
        }
    }
    return {path, path.substr(0, path.size() - gguf_ending.size())};
}

// Returns each GGUF file, or set of parts, once. Those that the listing has whole come first, then
// those nearer the top of the repository, then those in one file.
std::vector<GgufModel> gguf_files(const Listing &listing) {
    std::map<std::pair<std::string, unsigned>, std::pair<GgufModel, unsigned>> found;
    for (const auto &[path, info] : listing) {
        if (path.ends_with(gguf_ending)) {
            const GgufModel model = parse_gguf_name(path);
            ++found.try_emplace({model.stem, model.parts}, model, 0).first->second.second;
        }
    }
    std::map<std::tuple<bool, size_t, bool, std::string>, GgufModel> ordered;
    for (const auto &[key, entry] : found) {
        const auto &[model, listed_parts] = entry;
        ordered.emplace(std::tuple(listed_parts < model.parts, model.folders().size(),
                                   model.parts > 0, model.path),
                        model);
    }
    std::vector<GgufModel> models;
    for (const auto &[order, model] : ordered) {
        models.push_back(model);
    }
    return models;
}

bool has_any(const Names &words, std::span<const std::string_view> wanted) {
    return std::ranges::find_first_of(words, wanted) != words.end();
}

// A name such as MODEL-imatrix-Q4_K_M.gguf is a model that was made with an importance matrix.
bool is_companion(const GgufModel &file) {
    const Names words = file.words();
    Names folders = file.folders();
    const bool has_type = std::ranges::any_of(words, is_type_word);
    if (has_type) {
        std::erase(folders, "imatrix");
    }
    return (!words.empty() && has_any({words.front()}, companion_words)) ||
           has_any(folders, companion_words) ||
           lower_case(file.path).find("mmproj") != std::string::npos ||
           (!has_type && std::ranges::count(words, "imatrix") > 0 && file.parts == 0);
}

// MODEL-MTP-Q8_0.gguf is either a drafter, or a whole model that includes one.
bool may_be_drafter(const GgufModel &file) {
    Names words = file.words();
    std::erase(words, "imatrix");
    return has_any(words, companion_words) || has_any(words, drafter_words);
}

// Leaves out the companions. A name that may be a drafter's is taken for one if there is another.
std::vector<GgufModel> gguf_models(const Listing &listing) {
    std::vector<GgufModel> models = gguf_files(listing);
    std::erase_if(models, is_companion);
    if (!std::ranges::all_of(models, may_be_drafter)) {
        std::erase_if(models, may_be_drafter);
    }
    return models;
}

// The whole last word must match, so that F16 is not found in BF16, nor Q6_K in Q6_K_L.
bool ends_with_quant(const GgufModel &model, std::string quant) {
    if (quant.ends_with(gguf_ending)) {
        quant.resize(quant.size() - gguf_ending.size());
    }
    const std::string name = '/' + lower_case(model.stem);
    return std::ranges::any_of(std::string_view("/-._"),
                               [&](char separator) { return name.ends_with(separator + quant); });
}

bool is_of_quant(const GgufModel &model, const std::string &quant) {
    const Names folders = model.folders();
    return ends_with_quant(model, quant) || (!folders.empty() && folders.back() == quant);
}

bool has_name(const GgufModel &model, const std::string &name) {
    return std::ranges::any_of(model.files(), [&](const std::string &file) {
        return ('/' + lower_case(file)).ends_with('/' + name);
    });
}

Candidate gguf_candidate(const GgufModel &model, int rank) {
    const Names files = model.files();
    return {files.front(), files, rank};
}

bool has_folder(const Listing &listing) {
    return listing.contains("config.json") &&
           (listing.contains(single_weights_file) || listing.contains(shard_index_file));
}

Candidate folder_candidate(const Listing &listing) {
    Candidate folder{.rank = folder_rank};
    const bool takes_other_vocabulary = !listing.contains(huggingface::tokenizer_file) &&
                                        (listing.contains(huggingface::sentencepiece_file) ||
                                         listing.contains(huggingface::tiktoken_file));
    for (const std::string_view name : huggingface::folder_side_files()) {
        if (listing.contains(std::string(name)) ||
            (name == huggingface::tokenizer_file && !takes_other_vocabulary)) {
            folder.files.emplace_back(name);
        }
    }
    for (const auto &file : listing) {
        if (huggingface::is_module_file(file.first)) {
            folder.files.push_back(file.first);
        }
    }
    for (const char *name : {huggingface::sentencepiece_file, huggingface::added_tokens_file,
                             huggingface::tiktoken_file}) {
        if (takes_other_vocabulary && listing.contains(name)) {
            folder.files.emplace_back(name);
        }
    }
    if (!listing.contains(single_weights_file)) {
        folder.files.emplace_back(shard_index_file);
    }
    return folder;
}

std::vector<Candidate> named_candidates(const std::string &quant, const Listing &listing) {
    std::vector<Candidate> candidates;
    // A file's whole name leaves no doubt, so it may ask for a companion too.
    for (const GgufModel &file : gguf_files(listing)) {
        if (quant.ends_with(gguf_ending) && has_name(file, quant)) {
            candidates.push_back(gguf_candidate(file, 0));
        }
    }
    if (!candidates.empty()) {
        return candidates;
    }
    for (const GgufModel &model : gguf_models(listing)) {
        if (is_of_quant(model, quant)) {
            candidates.push_back(gguf_candidate(model, ends_with_quant(model, quant) ? 1 : 2));
        }
    }
    return candidates;
}

std::vector<Candidate> default_candidates(const Listing &listing) {
    std::vector<Candidate> candidates;
    if (has_folder(listing)) {
        candidates.push_back(folder_candidate(listing));
    }
    for (const GgufModel &model : gguf_models(listing)) {
        if (has_folder(listing) && may_be_drafter(model)) {
            continue;
        }
        const auto *quant = std::ranges::find_if(
            default_quants, [&](const char *usual) { return is_of_quant(model, usual); });
        candidates.push_back(gguf_candidate(model, quant == std::end(default_quants)
                                                       ? last_rank
                                                       : static_cast<int>(quant - default_quants)));
    }
    return candidates;
}

// Returns what follows the hub's address in a URL, or nothing if the text has none.
std::optional<std::string_view> after_hub_address(std::string_view text) {
    const char *mirror = std::getenv("HF_ENDPOINT");
    std::string endpoint = mirror ? mirror : "";
    endpoint.erase(endpoint.find_last_not_of('/') + 1);
    if (!endpoint.empty() && text.starts_with(endpoint + '/')) {
        return text.substr(endpoint.size() + 1);
    }
    for (const std::string scheme : {"https://", "http://", ""}) {
        for (const char *host : {"huggingface.co/", "www.huggingface.co/", "hf.co/", "hf://"}) {
            if (const std::string address = scheme + host; text.starts_with(address)) {
                return text.substr(address.size());
            }
        }
    }
    return std::nullopt;
}

// Turns OWNER/REPO/blob/main/FILE and its like into OWNER/REPO:FILE.
std::string spec_of_url(std::string_view url, std::string_view path) {
    const Names parts = split_list(path.substr(0, path.find_first_of("?#")), '/');
    const size_t file = parts.size() > 3 && has_any({parts[2]}, url_views) ? 4 : 2;
    if (parts.size() < 2 || (file == 4 && parts[3] != "main")) {
        throw std::invalid_argument(fmt::format(
            "{} is not on the branch main of a model; download it, and give its path", url));
    }
    const std::string repository = parts[0] + '/' + parts[1];
    if (parts.size() > file && parts.back().ends_with(gguf_ending)) {
        return fmt::format("{}:{}", repository, fmt::join(std::span(parts).subspan(file), "/"));
    }
    // A subfolder is named for its quant.
    return parts.size() > file && parts[2] == "tree" ? repository + ':' + parts.back() : repository;
}

} // namespace

bool ModelSpec::is_url(std::string_view text) {
    return text.find("://") != std::string_view::npos || after_hub_address(text);
}

ModelSpec ModelSpec::parse(std::string_view text) {
    if (const auto path = after_hub_address(text)) {
        return parse(spec_of_url(text, *path));
    }
    if (is_url(text)) {
        throw std::invalid_argument(
            fmt::format("{} is not on Hugging Face; download the file, and give its path", text));
    }
    const std::string_view repository = text.substr(0, text.find(':'));
    const std::string_view owner = repository.substr(0, repository.find('/'));
    const auto after = [](std::string_view whole, std::string_view start) {
        return std::string(whole.substr(std::min(start.size() + 1, whole.size())));
    };
    ModelSpec spec{std::string(owner), after(repository, owner), after(text, repository)};
    if (!is_valid_name(spec.owner) || !is_valid_name(spec.name)) {
        throw std::invalid_argument(
            fmt::format("'{}' is not OWNER/REPO[:QUANT], such as openai-community/gpt2", text));
    }
    return spec;
}

std::vector<Candidate> find_candidates(const ModelSpec &spec, const Listing &listing) {
    std::vector<Candidate> candidates = spec.quant.empty()
                                            ? default_candidates(listing)
                                            : named_candidates(lower_case(spec.quant), listing);
    std::ranges::stable_sort(candidates, {}, &Candidate::rank);
    return candidates;
}

std::vector<StoredModel> stored_models(const Listing &listing,
                                       const std::filesystem::path &folder) {
    std::vector<StoredModel> models;
    if (has_folder(listing)) {
        Candidate whole = folder_candidate(listing);
        for (const auto &[name, info] : listing) {
            // These shards belong to it even if its index is damaged.
            if (name.starts_with("model-0") && name.find("-of-") != std::string::npos &&
                name.ends_with(".safetensors")) {
                whole.files.push_back(name);
            }
        }
        try {
            std::ranges::copy(weight_files(listing, folder), std::back_inserter(whole.files));
        } catch (const FileError &) { // NOLINT(bugprone-empty-catch): Loading reports the index.
        }
        std::ranges::sort(whole.files);
        whole.files.erase(std::unique(whole.files.begin(), whole.files.end()), whole.files.end());
        std::erase_if(whole.files,
                      [&](const std::string &name) { return !listing.contains(name); });
        models.push_back({"", std::move(whole)});
    }
    for (const GgufModel &file : gguf_files(listing)) {
        if (!is_companion(file) && !file.stem.empty()) {
            models.push_back({file.stem, gguf_candidate(file, 0)});
        }
    }
    return models;
}

// Where a repository has several models, the name that shares the most words with this one's is
// its projector. F16 is as good as wider types, and every device is fast with it.
std::string projector_for(const std::string &model, const Listing &listing) {
    constexpr const char *types[] = {"f16", "bf16", "q8_0"};
    Names model_words = parse_gguf_name(model).words();
    model_words.erase(std::ranges::find_if(model_words, is_type_word), model_words.end());
    std::string best;
    std::pair<ptrdiff_t, ptrdiff_t> best_rank;
    for (const GgufModel &file : gguf_files(listing)) {
        const Names words = file.words();
        const auto is_shared = [&](const std::string &word) {
            return std::ranges::count(words, word) != 0;
        };
        const auto is_its_type = [&](const char *type) { return ends_with_quant(file, type); };
        const std::pair rank(-std::ranges::count_if(model_words, is_shared),
                             std::ranges::find_if(types, is_its_type) - types);
        if (lower_case(file.path).find("mmproj") != std::string::npos && file.path != model &&
            (best.empty() || rank < best_rank)) {
            best = file.path;
            best_rank = rank;
        }
    }
    return model.empty() ? "" : best;
}

bool has_clear_choice(const std::vector<Candidate> &candidates) {
    return !candidates.empty() && (candidates.front().rank < last_rank ||
                                   std::ranges::all_of(
                                       candidates,
                                       [&](const Candidate &candidate) {
                                           return candidate.model == candidates.front().model;
                                       }));
}

std::string explain_no_choice(const ModelSpec &spec, const Listing &listing) {
    const auto names_of = [](const std::vector<GgufModel> &models) {
        Names names;
        for (const GgufModel &model : models) {
            names.push_back(printable(model.path));
        }
        return fmt::format("{}", fmt::join(names, ", "));
    };
    std::vector<GgufModel> models = gguf_files(listing);
    const std::string all_names = names_of(models);
    std::erase_if(models, is_companion);
    if (!models.empty()) {
        return fmt::format("{} has no {} model; after the colon, name one of: {}",
                           spec.repository(), spec.quant.empty() ? "Q4_K_M" : spec.quant,
                           names_of(models));
    }
    if (has_folder(listing)) {
        return fmt::format("{} has no GGUF model; leave out :{}", spec.repository(), spec.quant);
    }
    if (!all_names.empty()) {
        return fmt::format("{} has only drafters, projectors or importance matrices ({}); name "
                           "the repository of the model itself",
                           spec.repository(), all_names);
    }
    return fmt::format("{} has neither a GGUF file nor config.json with safetensors weights; name "
                       "a repository that has",
                       spec.repository());
}

Names weight_files(const Listing &listing, const std::filesystem::path &snapshot) {
    if (listing.contains(single_weights_file)) {
        return {single_weights_file};
    }
    return shards_in_index(snapshot / shard_index_file);
}

} // namespace backplane::hub
