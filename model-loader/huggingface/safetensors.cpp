#include "safetensors.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "foreign_file.hpp"
#include "header_reader.hpp"
#include "json_file.hpp"
#include "stored_tensor.hpp"
#include "tensor_views.hpp"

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

std::vector<uint64_t> shape_of(const JsonNode &record) {
    std::vector<uint64_t> shape;
    for (const JsonNode &extent : record["shape"].members()) {
        shape.push_back(extent.integer(0, max_extent));
    }
    std::ranges::reverse(shape);
    return shape;
}

// Holds a tensor's record in the header of its shard.
struct Stored {
    JsonNode record;
    std::shared_ptr<const InputFile> file;
    uint64_t data_start;

    // Returns where in the file the tensor's bytes begin, of which there must be `size`.
    uint64_t start(uint64_t size) const {
        const auto [begin, end] = extent_of(record);
        if (end - begin != size) {
            throw record["data_offsets"].must_be(
                fmt::format("{} bytes apart, to hold its shape", size));
        }
        return data_start + begin;
    }
};

Tensor plain_tensor(const Stored &stored) {
    const JsonNode &record = stored.record;
    Tensor tensor{
        .name = record.key(), .type = type_of(record["dtype"]), .shape = shape_of(record)};
    check_tensor_form(tensor, stored.file->path());
    attach_tensor(tensor, stored.file, stored.start(tensor.byte_count()));
    return tensor;
}

// The pair has neighbouring weights in a byte, and our block has those that are 16 apart.
bp_block_mxfp4 mxfp4_block(uint8_t exponent, const uint8_t *pairs) {
    bp_block_mxfp4 block{.exponent = exponent};
    for (size_t i = 0; i < 8; ++i) {
        block.nibbles[2 * i] = (pairs[i] & 0x0f) | (pairs[i + 8] << 4);
        block.nibbles[2 * i + 1] = (pairs[i] >> 4) | (pairs[i + 8] & 0xf0);
    }
    return block;
}

Tensor mxfp4_tensor(std::string name, const Stored &blocks, const Stored &scales) {
    constexpr uint64_t nibble_bytes = sizeof bp_block_mxfp4::nibbles;
    Tensor tensor{.name = std::move(name), .type = BP_TYPE_MXFP4, .shape = shape_of(scales.record)};
    std::vector<uint64_t> blocks_shape = tensor.shape;
    blocks_shape.insert(blocks_shape.begin(), nibble_bytes);
    if (tensor.shape.empty() || shape_of(blocks.record) != blocks_shape) {
        throw blocks.record["shape"].must_be("that of its scales, with 16 bytes for each");
    }
    tensor.shape[0] *= 2 * nibble_bytes;
    check_tensor_form(tensor, blocks.file->path());

    const uint64_t total = tensor.byte_count() / sizeof(bp_block_mxfp4);
    const auto read = [blocks_file = blocks.file, blocks_start = blocks.start(total * nibble_bytes),
                       scales_file = scales.file, scales_start = scales.start(total)](
                          uint64_t first, uint64_t count, std::byte *out) {
        std::vector<uint8_t> pairs(count * nibble_bytes);
        std::vector<uint8_t> exponents(count);
        blocks_file->read(blocks_start + first * nibble_bytes,
                          std::as_writable_bytes(std::span(pairs)));
        scales_file->read(scales_start + first, std::as_writable_bytes(std::span(exponents)));
        for (uint64_t i = 0; i < count; ++i) {
            const bp_block_mxfp4 block = mxfp4_block(exponents[i], &pairs[i * nibble_bytes]);
            std::memcpy(out + i * sizeof block, &block, sizeof block);
        }
    };
    return computed(std::move(tensor), sizeof(bp_block_mxfp4), read);
}

// MXFP4 is stored as two tensors of bytes, NAME_blocks and NAME_scales, perhaps in two shards.
std::vector<Tensor> describe_tensors(const std::vector<Stored> &all) {
    constexpr std::string_view blocks_ending = "_blocks";
    const auto is_bytes = [](const Stored &stored, std::string_view ending) {
        return stored.record.key().ends_with(ending) && stored.record["dtype"].text() == "U8";
    };
    std::map<std::string, const Stored *> scales;
    for (const Stored &stored : all) {
        if (is_bytes(stored, "_scales")) {
            scales[stored.record.key()] = &stored;
        }
    }

    std::vector<Tensor> tensors;
    for (const Stored &stored : all) {
        const std::string &key = stored.record.key();
        if (is_bytes(stored, blocks_ending)) {
            const std::string name = key.substr(0, key.size() - blocks_ending.size());
            const auto partner = scales.find(name + "_scales");
            if (partner == scales.end()) {
                throw FileError(stored.file->path(),
                                "tensor {} lacks its scales; download the model again",
                                quoted_excerpt(key));
            }
            tensors.push_back(mxfp4_tensor(name, stored, *partner->second));
        } else if (!scales.contains(key)) {
            tensors.push_back(plain_tensor(stored));
        }
    }
    return tensors;
}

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

Model read_safetensors(const fs::path &folder, const LoadOptions &options,
                       const std::function<bool(std::string_view name)> &is_weight) {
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
            .tensors = describe_tensors(weights)};
}

} // namespace backplane
