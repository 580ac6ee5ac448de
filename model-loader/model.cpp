#include "model.hpp"

#include <algorithm>
#include <numeric>

#include <fmt/format.h>

#include "file_error.hpp"
#include "foreign_file.hpp"
#include "gguf.hpp"
#include "huggingface/folder.hpp"
#include "safetensors.hpp"

namespace backplane {

uint64_t Tensor::element_count() const {
    return std::accumulate(shape.begin(), shape.end(), uint64_t{1}, std::multiplies<>());
}

uint64_t Tensor::byte_count() const {
    return bp_row_bytes(type, element_count());
}

std::string Model::container() const {
    return format + (version == 0 ? "" : fmt::format(" v{}", version)) +
           (parts == 1 ? "" : fmt::format(" in {} parts", parts));
}

std::string Model::summary() const {
    return fmt::format("{}: {}{}{}", path.string(), container(), notices.empty() ? "" : "; ",
                       fmt::join(notices, "; "));
}

const Tensor *Model::find_tensor(std::string_view name) const {
    const auto found = std::ranges::find(tensors, name, &Tensor::name);
    return found == tensors.end() ? nullptr : &*found;
}

Model load_model(const std::filesystem::path &path, const LoadOptions &options) {
    if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) {
        return huggingface::read_folder(path, options);
    }
    const auto file = std::make_shared<const InputFile>(path, options.map);
    refuse_foreign_file(*file);

    // A file cut off inside the magic is still a GGUF file, and is told that it is incomplete.
    const uint64_t magic_size = std::min<uint64_t>(file->size(), gguf_magic.size());
    if (gguf_magic.starts_with(file->read_text(0, magic_size))) {
        return read_gguf(file);
    }
    if (looks_like_safetensors(*file)) {
        throw FileError(path, "a safetensors file holds only weights; name the folder that has it "
                              "together with config.json and tokenizer.json");
    }
    throw FileError(path, "not a model in a known format; name a GGUF file or a Hugging Face "
                          "folder with config.json and safetensors weights");
}

} // namespace backplane
