#include "foreign_file.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <string_view>

#include "file_error.hpp"
#include "header_reader.hpp"
#include "json_file.hpp"

namespace backplane {
namespace {

using namespace std::string_view_literals;

constexpr auto pickle_advice = "this is a PyTorch checkpoint (a pickle) or a zip archive; download "
                               "the model as safetensors or GGUF";
constexpr auto lora_advice =
    "this is a LoRA adapter, not a model; name the model that it was trained "
    "on, and give this with --lora";
constexpr auto archive_advice = "this is a compressed archive; unpack it, and name the model in it";

struct Signature {
    std::string_view start;
    std::string_view advice;
};

// Short signatures run to four bytes, at which they would be an absurd length for the header of a
// safetensors file, the one format of ours that has no magic.
constexpr auto signatures = std::to_array<Signature>({
    {"version https://git-lfs", "this is a Git LFS pointer, not the file itself; run "
                                "`git lfs pull` in its repository, or use `backplane pull`"},
    {"PK\x03\x04", pickle_advice},
    {"\x80\x02\x8a\x0a", pickle_advice},
    {"\xfd"
     "7zXZ",
     archive_advice},
    {"\x28\xb5\x2f\xfd", archive_advice},
    {"7z\xbc\xaf", archive_advice},
    {"Rar!", archive_advice},
    {"algg", lora_advice},
    {"nsgg", "this is a session that llama.cpp saved, not a model; name the model itself"},
});

std::string start_of(const InputFile &file) {
    return file.read_text(0, std::min<uint64_t>(file.size(), 256));
}

bool is_web_page(std::string_view start) {
    start.remove_prefix(std::min(start.find_first_not_of(" \t\r\n\xef\xbb\xbf"), start.size()));
    return std::ranges::any_of(std::array{"<!doctype"sv, "<html"sv, "<?xml"sv}, [&](auto tag) {
        return std::ranges::equal(start.substr(0, tag.size()), tag,
                                  [](unsigned char a, char b) { return std::tolower(a) == b; });
    });
}

} // namespace

bool looks_like_safetensors(const InputFile &file) {
    if (file.size() <= sizeof(uint64_t)) {
        return false;
    }
    HeaderReader header(file);
    return header.number<uint64_t>() <= max_json_bytes && header.bytes(1) == "{";
}

void refuse_foreign_file(const InputFile &file) {
    if (file.size() == 0) {
        throw FileError(file.path(), "the file is empty; download it again");
    }
    const std::string start = start_of(file);
    if (is_web_page(start)) {
        throw FileError(file.path(), "this is a web page (HTML), not a model; download from the "
                                     "file's own link, or use `backplane pull`");
    }
    for (const Signature &signature : signatures) {
        if (start.starts_with(signature.start)) {
            throw FileError(file.path(), "{}", signature.advice);
        }
    }
}

void refuse_unknown_file(const InputFile &file) {
    const std::string start = start_of(file);
    const auto advice = [&]() -> std::string_view {
        if (looks_like_safetensors(file)) {
            return file.path().filename() == "adapter_model.safetensors"
                       ? lora_advice
                       : "a safetensors file holds only weights; name the folder that has it "
                         "together with config.json and tokenizer.json";
        }
        if (start.size() > 1 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5) {
            return pickle_advice; // the second byte is the pickle's protocol
        }
        if (start.starts_with("\x1f\x8b")) {
            return archive_advice;
        }
        if (start.starts_with('{')) {
            return "this is JSON, not a model; if it is from a Hugging Face folder, name that";
        }
        if (start.find_first_not_of('\0') == std::string::npos) {
            return "the file starts with zeros, as an unfinished download can; download it again";
        }
        return "not a model in a known format; name a GGUF file or a Hugging Face folder with "
               "config.json and safetensors weights";
    };
    throw FileError(file.path(), "{}", advice());
}

void refuse_foreign_folder(const std::filesystem::path &folder) {
    if (exists(folder / "adapter_config.json") && !exists(folder / "config.json")) {
        throw FileError(folder, "{}", lora_advice);
    }
}

void refuse_foreign_gguf(const Model &model) {
    const auto type = model.metadata.find<std::string>("general.type");
    if (type == "adapter") {
        throw FileError(model.path, "{}", lora_advice);
    }
    if (type == "mmproj" || model.metadata.find<std::string>("general.architecture") == "clip") {
        throw FileError(model.path,
                        "this is the image or audio encoder (mmproj) of a model; name "
                        "the GGUF file of its language model, and give this with --mmproj");
    }
}

std::shared_ptr<const InputFile> open_part(const Model &model, size_t index,
                                           const LoadOptions &options) {
    const std::filesystem::path &path = model.files[index];
    if (!std::filesystem::exists(path)) {
        throw FileError(model.path, "part {} of {} is missing; download {} into the same folder",
                        index + 1, model.files.size(), path.filename().string());
    }
    auto file = std::make_shared<const InputFile>(path, options.map);
    refuse_foreign_file(*file);
    return file;
}

FileError foreign_part(const Model &model, const std::filesystem::path &part,
                       std::string_view cause) {
    return {part, "this part does not belong with {}: {}; download all {} parts of one model",
            model.path.filename().string(), cause, model.files.size()};
}

} // namespace backplane
