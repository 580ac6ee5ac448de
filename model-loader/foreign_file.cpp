#include "foreign_file.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <string_view>

#include "file_error.hpp"

namespace backplane {
namespace {

using namespace std::string_view_literals;

constexpr auto pickle_advice =
    "this is a zip archive or a PyTorch checkpoint; download the model as safetensors or GGUF";
constexpr auto legacy_advice =
    "this is a ggml file from before GGUF, which is not supported; download the model as GGUF";

struct Signature {
    std::string_view start;
    std::string_view advice;
};

// Short signatures run to four bytes, at which they would be an absurd length for the header of a
// safetensors file, the one format of ours that has no magic.
constexpr auto signatures = std::to_array<Signature>({
    {"version https://git-lfs", "this is a Git LFS pointer, not the file itself; run "
                                "`git lfs pull` in its repository, or use `host pull`"},
    {"PK\x03\x04", pickle_advice},
    {"\x80\x02\x8a\x0a", pickle_advice},
    {"lmgg", legacy_advice},
    {"fmgg", legacy_advice},
    {"tjgg", legacy_advice},
    {"algg", "this is a LoRA adapter, not a model; name the model that it was merged into"},
});

bool is_web_page(std::string_view start) {
    start.remove_prefix(std::min(start.find_first_not_of(" \t\r\n\xef\xbb\xbf"), start.size()));
    return std::ranges::any_of(std::array{"<!doctype"sv, "<html"sv, "<?xml"sv}, [&](auto tag) {
        return std::ranges::equal(start.substr(0, tag.size()), tag,
                                  [](unsigned char a, char b) { return std::tolower(a) == b; });
    });
}

} // namespace

void refuse_foreign_file(const InputFile &file) {
    if (file.size() == 0) {
        throw FileError(file.path(), "the file is empty; download it again");
    }
    const std::string start = file.read_text(0, std::min<uint64_t>(file.size(), 256));
    if (is_web_page(start)) {
        throw FileError(file.path(), "this is a web page (HTML), not a model; download from the "
                                     "file's own link, or use `host pull`");
    }
    for (const Signature &signature : signatures) {
        if (start.starts_with(signature.start)) {
            throw FileError(file.path(), "{}", signature.advice);
        }
    }
}

} // namespace backplane
