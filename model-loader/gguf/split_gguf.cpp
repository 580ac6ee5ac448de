#include "gguf.hpp"

#include <limits>
#include <set>

#include "foreign_file.hpp"

namespace backplane {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view index_key = "split.no"; // counts from 0, and the names from 1
constexpr std::string_view count_key = "split.count";
constexpr std::string_view tensor_count_key = "split.tensors.count";

std::vector<fs::path> part_paths(const Model &named, uint32_t count) {
    const uint32_t own_index = named.metadata.find<uint32_t>(index_key).value_or(0);
    if (count > std::numeric_limits<uint16_t>::max() || own_index >= count) {
        throw FileError(named.path,
                        "the file is damaged: it claims to be part {} of {}; download it again",
                        uint64_t{own_index} + 1, count);
    }
    const std::string path = named.path.string();
    const std::string ending = gguf_part_ending(own_index, count);
    if (!path.ends_with(ending)) {
        throw FileError(named.path,
                        "this is part {} of {}, and the others are found by its name; make the "
                        "name end in {}",
                        own_index + 1, count, ending);
    }
    std::vector<fs::path> paths;
    for (uint32_t index = 0; index < count; ++index) {
        paths.emplace_back(path.substr(0, path.size() - ending.size()) +
                           gguf_part_ending(index, count));
    }
    return paths;
}

Model read_part(const Model &named, uint32_t index, const LoadOptions &options) {
    const auto file = open_part(named, index, options);
    if (!gguf_magic.starts_with(file->read_magic())) {
        throw foreign_part(named, file->path(), "it is not a GGUF file");
    }
    Model part = read_gguf(file, options);
    if (part.metadata.find<uint32_t>(index_key) != index ||
        part.metadata.find<uint32_t>(count_key) != named.files.size()) {
        throw foreign_part(named, part.path,
                           fmt::format("its header does not make it part {}", index + 1));
    }
    if (part.metadata.find<uint32_t>(tensor_count_key) !=
        named.metadata.find<uint32_t>(tensor_count_key)) {
        throw foreign_part(named, part.path, "its model has another count of tensors");
    }
    return part;
}

// Nothing else in a part names its model, so one of another size must be told by its tensors.
bool has_other_width(const Tensor &tensor, const Metadata &metadata) {
    const std::string architecture =
        metadata.find<std::string>("general.architecture").value_or("");
    const auto width = metadata.find<uint64_t>(architecture + ".embedding_length");
    return width && tensor.name.ends_with(".attn_norm.weight") && tensor.shape[0] != *width;
}

} // namespace

std::string gguf_part_ending(uint32_t index, uint32_t count) {
    return fmt::format("-{:05}-of-{:05}.gguf", uint64_t{index} + 1, count);
}

Model with_other_parts(Model named, const LoadOptions &options) {
    const uint32_t count = named.metadata.find<uint32_t>(count_key).value_or(1);
    if (count <= 1) {
        return named;
    }
    named.files = part_paths(named, count);

    Model whole{.path = named.path,
                .format = named.format,
                .version = named.version,
                .parts = count,
                .files = named.files};
    std::set<std::string> names;
    for (uint32_t index = 0; index < count; ++index) {
        Model part = read_part(named, index, options);
        if (index == 0) {
            whole.metadata = std::move(part.metadata);
        }
        for (Tensor &tensor : part.tensors) {
            if (!names.insert(tensor.name).second || has_other_width(tensor, whole.metadata)) {
                throw foreign_part(named, part.path,
                                   fmt::format("its tensor {} is in another part too, or has "
                                               "another width than the model",
                                               quoted_excerpt(tensor.name)));
            }
            whole.tensors.push_back(std::move(tensor));
        }
    }
    if (const auto expected = whole.metadata.find<uint32_t>(tensor_count_key);
        expected && *expected != whole.tensors.size()) {
        throw FileError(named.path,
                        "its parts hold {} tensors, not {}, so one belongs to another model; "
                        "download all {} parts of one model",
                        whole.tensors.size(), *expected, count);
    }
    for (const std::string_view key : {index_key, count_key, tensor_count_key}) {
        whole.metadata.erase(key);
    }
    return whole;
}

} // namespace backplane
