#include "safetensors.hpp"

#include <algorithm>
#include <set>

#include "foreign_file.hpp"
#include "header_reader.hpp"
#include "json_file.hpp"
#include "stored_tensor.hpp"
#include "tensor_records.hpp"

namespace backplane {
namespace {

namespace fs = std::filesystem;

void read_shard(const std::shared_ptr<const InputFile> &file,
                const std::function<bool(std::string_view)> &is_weight,
                std::vector<Stored> &weights) {
    refuse_foreign_file(*file);
    if (file->size() > sizeof(uint64_t) && !looks_like_safetensors(*file)) {
        throw FileError(file->path(), "not a safetensors file; download it again");
    }
    HeaderReader header(*file);
    std::vector<JsonNode> records =
        JsonNode::parse(file->path(), header.bytes(header.number<uint64_t>())).members();
    std::erase_if(records, [](const JsonNode &record) { return record.key() == "__metadata__"; });

    uint64_t data_size = 0;
    for (const JsonNode &record : records) {
        data_size = std::max(data_size, extent_of(record).end);
    }
    check_file_is_whole(*file, header.position() + data_size);

    for (const JsonNode &record : records) {
        if (is_weight(record.key())) {
            weights.push_back({record, file, header.position()});
        }
    }
}

std::vector<std::string> shard_names(const fs::path &folder) {
    if (fs::exists(folder / single_weights_file)) {
        return {single_weights_file};
    }
    const fs::path index = folder / shard_index_file;
    if (!fs::exists(index)) {
        throw FileError(folder, "the folder has neither model.safetensors nor an index of shards; "
                                "download the weights as safetensors (PyTorch files are not read)");
    }
    return shards_in_index(index);
}

} // namespace

std::vector<std::string> shards_in_index(const fs::path &index) {
    std::set<std::string> names;
    for (const JsonNode &shard : JsonNode::read(index)["weight_map"].members()) {
        if (fs::path(shard.text()).has_parent_path()) {
            throw shard.must_be("the name of a file in the same folder");
        }
        names.insert(shard.text());
    }
    return {names.begin(), names.end()};
}

Model read_safetensors_file(const fs::path &path) {
    std::vector<Stored> weights;
    read_shard(
        std::make_shared<const InputFile>(path), [](std::string_view) { return true; }, weights);
    return {.path = path,
            .format = "safetensors",
            .tensors = describe_tensors(weights, Quantization::none)};
}

Model read_safetensors(const fs::path &folder, const LoadOptions &options,
                       const std::function<bool(std::string_view name)> &is_weight,
                       const Quantization &quantization) {
    const std::vector<std::string> shards = shard_names(folder);
    std::vector<Stored> weights;
    for (const std::string &shard : shards) {
        if (!fs::exists(folder / shard)) {
            throw FileError(folder, "the shard {} is missing; download it into this folder",
                            quoted_excerpt(shard));
        }
        read_shard(std::make_shared<const InputFile>(folder / shard, options.map), is_weight,
                   weights);
    }
    return {.path = folder,
            .format = "safetensors",
            .parts = static_cast<uint32_t>(shards.size()),
            .tensors = describe_tensors(weights, quantization)};
}

} // namespace backplane
