#include "safetensors.hpp"

#include <algorithm>
#include <set>

#include "foreign_file.hpp"
#include "header_reader.hpp"
#include "json_file.hpp"
#include "stored_tensor.hpp"

namespace backplane {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t max_extent = uint64_t{1} << 50;

bp_type type_of(const JsonNode &dtype) {
    if (dtype.text() == "F32") {
        return BP_TYPE_F32;
    }
    if (dtype.text() == "F16") {
        return BP_TYPE_F16;
    }
    if (dtype.text() == "BF16") {
        return BP_TYPE_BF16;
    }
    throw dtype.unsupported("download the model as BF16, F16 or F32, or as GGUF");
}

struct Extent {
    uint64_t begin; // from the start of the data
    uint64_t end;
};

Extent extent_of(const JsonNode &record) {
    const std::vector<JsonNode> offsets = record["data_offsets"].members();
    if (offsets.size() != 2) {
        throw record["data_offsets"].must_be("a pair of offsets");
    }
    const uint64_t begin = offsets[0].integer(0, max_extent);
    return {begin, offsets[1].integer(begin, max_extent)};
}

Tensor describe_tensor(const JsonNode &record, const fs::path &path) {
    Tensor tensor{.name = record.key(), .type = type_of(record["dtype"])};
    for (const JsonNode &extent : record["shape"].members()) {
        tensor.shape.push_back(extent.integer(0, max_extent));
    }
    std::ranges::reverse(tensor.shape);
    check_tensor_form(tensor, path);
    if (const auto [begin, end] = extent_of(record); end - begin != tensor.byte_count()) {
        throw record["data_offsets"].must_be(
            fmt::format("{} bytes apart, to hold its shape", tensor.byte_count()));
    }
    return tensor;
}

void read_shard(const std::shared_ptr<const InputFile> &file,
                const std::function<bool(std::string_view)> &is_weight,
                std::vector<Tensor> &tensors) {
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
            tensors.push_back(describe_tensor(record, file->path()));
            attach_tensor(tensors.back(), file, header.position() + extent_of(record).begin);
        }
    }
}

std::set<std::string> shard_names(const fs::path &folder) {
    if (fs::exists(folder / "model.safetensors")) {
        return {"model.safetensors"};
    }
    const fs::path index = folder / "model.safetensors.index.json";
    if (!fs::exists(index)) {
        throw FileError(folder, "the folder has neither model.safetensors nor an index of shards; "
                                "download the weights as safetensors (PyTorch files are not read)");
    }
    std::set<std::string> names;
    for (const JsonNode &shard : JsonNode::read(index)["weight_map"].members()) {
        if (fs::path(shard.text()).has_parent_path()) {
            throw shard.must_be("the name of a file in the same folder");
        }
        names.insert(shard.text());
    }
    return names;
}

} // namespace

bool looks_like_safetensors(const InputFile &file) {
    if (file.size() <= sizeof(uint64_t)) {
        return false;
    }
    HeaderReader header(file);
    return header.number<uint64_t>() <= max_json_bytes && header.bytes(1) == "{";
}

Model read_safetensors(const fs::path &folder, const LoadOptions &options,
                       const std::function<bool(std::string_view name)> &is_weight) {
    const std::set<std::string> shards = shard_names(folder);
    Model model{
        .path = folder, .format = "safetensors", .parts = static_cast<uint32_t>(shards.size())};
    for (const std::string &shard : shards) {
        if (!fs::exists(folder / shard)) {
            throw FileError(folder, "the shard {} is missing; download it into this folder",
                            quoted_excerpt(shard));
        }
        read_shard(std::make_shared<const InputFile>(folder / shard, options.map), is_weight,
                   model.tensors);
    }
    return model;
}

} // namespace backplane
