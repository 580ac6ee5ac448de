#include "tensor_records.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "integer_matrix.hpp"
#include "stored_tensor.hpp"
#include "tensor_views.hpp"

namespace backplane {
namespace {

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

Tensor plain_tensor(const Stored &stored) {
    const JsonNode &record = stored.record;
    Tensor tensor{.name = record.key(), .type = type_of(record["dtype"]), .shape = stored.shape()};

    // Towers have bounds that are single numbers, and convolutions over five dimensions.
    if (tensor.shape.empty() && (tensor.name.ends_with("_min") || tensor.name.ends_with("_max"))) {
        tensor.shape = {1};
    } else if (tensor.shape.size() == 5 && tensor.shape[3] == 3) { // the colours
        tensor.shape[3] *= tensor.shape[4];
        tensor.shape.pop_back();
    }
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
    Tensor tensor{.name = std::move(name), .type = BP_TYPE_MXFP4, .shape = scales.shape()};
    std::vector<uint64_t> blocks_shape = tensor.shape;
    blocks_shape.insert(blocks_shape.begin(), nibble_bytes);
    if (blocks.shape().size() == 2 && blocks_shape.size() == 3) { // A row may be one dimension.
        blocks_shape = {nibble_bytes * blocks_shape[1], blocks_shape[2]};
    }
    if (tensor.shape.empty() || blocks.shape() != blocks_shape) {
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

// Finds the tensors that belong to a quantized matrix, and remembers which it has handed out.
class Companions {
public:
    explicit Companions(const std::vector<Stored> &all) {
        for (const Stored &stored : all) {
            by_name_[stored.record.key()] = &stored;
        }
    }

    std::optional<Stored> find(const std::string &name) {
        const auto found = by_name_.find(name);
        if (found == by_name_.end()) {
            return std::nullopt;
        }
        taken_.insert(name);
        return *found->second;
    }

    Stored get(const std::string &name, const Stored &owner, std::string_view what) {
        if (std::optional<Stored> found = find(name)) {
            return *std::move(found);
        }
        throw FileError(owner.file->path(), "tensor {} lacks its {}; download the model again",
                        quoted_excerpt(owner.record.key()), what);
    }

    bool is_taken(const std::string &name) const { return taken_.contains(name); }

private:
    std::map<std::string, const Stored *> by_name_;
    std::set<std::string> taken_;
};

// Returns nothing unless `stored` holds the quants of a matrix.
std::optional<Tensor> quantized_tensor(const Stored &stored, Quantization quantization,
                                       Companions &others, BandCache &cache) {
    const std::string &key = stored.record.key();
    if (constexpr std::string_view ending = "_blocks";
        key.ends_with(ending) && stored.dtype() == "U8") {
        const std::string name = key.substr(0, key.size() - ending.size());
        return mxfp4_tensor(name, stored, others.get(name + "_scales", stored, "scales"));
    }
    const std::string layer = key.substr(0, key.rfind('.') + 1);
    const std::string role = key.substr(layer.size());
    IntegerMatrix matrix{.name = layer + "weight", .quantization = quantization, .quants = stored};
    if (quantization == Quantization::compressed_tensors) {
        if (role != "weight_packed" && (role != "weight" || stored.dtype() != "I8")) {
            return std::nullopt;
        }
        matrix.scales = others.get(layer + "weight_scale", stored, "scales");
        if (stored.dtype() == "U8") {
            return mxfp4_tensor(matrix.name, stored, matrix.scales);
        }
        matrix.zeros = others.find(layer + "weight_zero_point");
        matrix.column_groups = others.find(layer + "weight_g_idx");
        if (role == "weight_packed") {
            matrix.shape = others.get(layer + "weight_shape", stored, "shape");
        }
    } else if (quantization != Quantization::none && role == "qweight") {
        matrix.scales = others.get(layer + "scales", stored, "scales");
        matrix.zeros = others.get(layer + "qzeros", stored, "zero points");
        matrix.column_groups = others.find(layer + "g_idx");
    } else {
        return std::nullopt;
    }
    return integer_tensor(matrix, cache);
}

// These say how compressed-tensors would round activations and the cache, which is up to a backend.
bool is_for_activations(std::string_view name) {
    constexpr std::string_view endings[] = {".input_scale", ".input_zero_point", ".k_scale",
                                            ".v_scale", ".q_scale"};
    return std::ranges::any_of(endings, [&](auto ending) { return name.ends_with(ending); });
}

} // namespace

Extent extent_of(const JsonNode &record) {
    const std::vector<JsonNode> offsets = record["data_offsets"].members();
    if (offsets.size() != 2) {
        throw record["data_offsets"].must_be("a pair of offsets");
    }
    const uint64_t begin = offsets[0].integer(0, max_extent);
    return {begin, offsets[1].integer(begin, max_extent)};
}

std::vector<uint64_t> Stored::shape() const {
    std::vector<uint64_t> sides;
    for (const JsonNode &extent : record["shape"].members()) {
        sides.push_back(extent.integer(0, max_extent));
    }
    std::ranges::reverse(sides);
    return sides;
}

uint64_t Stored::start(uint64_t size) const {
    const auto [begin, end] = extent_of(record);
    if (end - begin != size) {
        throw record["data_offsets"].must_be(
            fmt::format("{} bytes apart, to hold its shape", size));
    }
    return data_start + begin;
}

std::vector<Tensor> describe_tensors(const std::vector<Stored> &all, Quantization quantization) {
    Companions others(all);
    const auto cache = std::make_shared<BandCache>();
    std::vector<std::optional<Tensor>> quantized;
    quantized.reserve(all.size());
    for (const Stored &stored : all) {
        quantized.push_back(quantized_tensor(stored, quantization, others, *cache));
    }

    std::vector<Tensor> tensors;
    for (size_t i = 0; i < all.size(); ++i) {
        const std::string &key = all[i].record.key();
        if (quantized[i]) {
            tensors.push_back(*std::move(quantized[i]));
        } else if (!others.is_taken(key) &&
                   !(quantization == Quantization::compressed_tensors && is_for_activations(key))) {
            tensors.push_back(plain_tensor(all[i]));
        }
    }
    return tensors;
}

} // namespace backplane
