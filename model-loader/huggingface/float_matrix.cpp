#include "float_matrix.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "backplane/graph.h"
#include "stored_tensor.hpp"
#include "tensor_views.hpp"

namespace backplane {
namespace {

// The pairs have neighbouring weights in a byte, and our blocks have those that are Size apart.
template <size_t Size>
void part_pairs(const uint8_t *pairs, uint8_t (&nibbles)[Size]) {
    for (size_t i = 0; i < Size / 2; ++i) {
        nibbles[2 * i] = (pairs[i] & 0x0f) | (pairs[i + Size / 2] << 4);
        nibbles[2 * i + 1] = (pairs[i] >> 4) | (pairs[i + Size / 2] & 0xf0);
    }
}

// Returns a tensor of bytes, as if they were 8-bit floats.
Tensor byte_tensor(const Stored &stored) {
    return stored.as_tensor(BP_TYPE_F8_E4M3, stored.shape());
}

// Scales are floats or exponents, and a lone one may have no dimensions.
Tensor scales_of(const Stored &stored) {
    if (stored.dtype() != "U8" && stored.dtype() != "F8_E8M0") {
        return stored.as_tensor(stored.float_type(),
                                stored.shape().empty() ? std::vector<uint64_t>{1} : stored.shape());
    }
    const Tensor exponents = byte_tensor(stored);
    return computed({.name = exponents.name, .type = BP_TYPE_F32, .shape = exponents.shape},
                    sizeof(float), [exponents](uint64_t first, uint64_t count, std::byte *out) {
                        std::vector<std::byte> bytes(count);
                        exponents.read(first, bytes);
                        for (uint64_t i = 0; i < count; ++i) {
                            const float scale =
                                std::ldexp(1.0F, std::to_integer<int>(bytes[i]) - 127);
                            std::memcpy(out + i * sizeof scale, &scale, sizeof scale);
                        }
                    });
}

// A block need not divide the matrix, so the number of scales alone does not always tell its sides.
ScaleBlock block_of(const Tensor &matrix, const Stored &scales, uint64_t count,
                    std::vector<ScaleBlock> blocks) {
    const uint64_t columns = matrix.shape[0];
    const uint64_t rows = matrix.shape[1];
    const uint64_t depth = matrix.element_count() / (rows * columns);
    const std::vector<uint64_t> shape = scales.shape();

    // ModelOpt puts a dimension of 1 after each side of the grid.
    const uint64_t across = shape.size() == 4                     ? shape[1]
                            : shape.size() == matrix.shape.size() ? shape[0]
                                                                  : 1;
    const uint64_t down = count / (across * depth);
    if (across * down * depth == count) {
        const bool divides = rows % down == 0 && columns % across == 0;
        blocks.push_back(divides ? ScaleBlock{rows / down, columns / across}
                                 : ScaleBlock{128, 128});
        for (const ScaleBlock &block : blocks) {
            if ((rows + block.rows - 1) / block.rows == down &&
                (columns + block.columns - 1) / block.columns == across) {
                return block;
            }
        }
    }
    throw scales.record["shape"].must_be(
        fmt::format("that of a grid over a matrix of [{}, {}]", rows, columns));
}

// Returns NVFP4 with a scale of 1. Zeros fill the last block of each row.
Tensor unscaled_nvfp4(std::string name, const Tensor &pairs, const Tensor &factors) {
    constexpr uint64_t block_groups = sizeof bp_block_nvfp4::factors;
    const uint64_t groups = factors.shape[0];
    const uint64_t blocks = (groups + block_groups - 1) / block_groups;
    Tensor view{.name = std::move(name), .type = BP_TYPE_NVFP4, .shape = factors.shape};
    view.shape[0] = blocks * block_groups * 16;
    const auto read = [=](uint64_t first, uint64_t count, std::byte *out) {
        std::vector<uint8_t> own_pairs(count * groups * 8);
        std::vector<bp_e4m3> own_factors(count * groups);
        pairs.read(first * groups * 8, std::as_writable_bytes(std::span(own_pairs)));
        factors.read(first * groups, std::as_writable_bytes(std::span(own_factors)));
        for (uint64_t index = 0; index < count * blocks; ++index) {
            const uint64_t skipped = index % blocks * block_groups;
            bp_block_nvfp4 block{};
            for (uint64_t i = 0; i < std::min(block_groups, groups - skipped); ++i) {
                const uint64_t group = index / blocks * groups + skipped + i;
                block.factors[i] = own_factors[group];
                part_pairs(&own_pairs[group * 8], block.nibbles[i]);
            }
            std::memcpy(out + index * sizeof block, &block, sizeof block);
        }
    };
    return computed(std::move(view), blocks * sizeof(bp_block_nvfp4), read);
}

} // namespace

Tensor fp8_tensor(const Stored &quants, const Stored &scales, const Quantization &quantization) {
    Tensor matrix = byte_tensor(quants);
    if (matrix.shape.size() < 2) {
        throw quants.record["shape"].must_be("that of a matrix");
    }
    matrix.hints = quantization.fp8_activations ? uint32_t{BP_WEIGHT_FP8_ACTIVATIONS} : 0;
    Tensor values = scales_of(scales);
    const ScaleBlock block = block_of(matrix, scales, values.element_count(), quantization.blocks);
    return with_scales(std::move(matrix), std::move(values), block);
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
            bp_block_mxfp4 block{.exponent = exponents[i]};
            part_pairs(&pairs[i * nibble_bytes], block.nibbles);
            std::memcpy(out + i * sizeof block, &block, sizeof block);
        }
    };
    return computed(std::move(tensor), sizeof(bp_block_mxfp4), read);
}

Tensor nvfp4_tensor(std::string name, const Stored &pairs, const Stored &factors,
                    const Stored &scale, bool divides) {
    const Tensor groups = byte_tensor(factors);
    std::vector<uint64_t> pairs_shape = groups.shape;
    pairs_shape[0] *= 8;
    if (pairs_shape.size() < 2 || pairs.shape() != pairs_shape) {
        throw pairs.record["shape"].must_be("that of its scales, with 8 bytes for each");
    }
    const uint64_t columns = 16 * groups.shape[0];
    Tensor values = scales_of(scale);
    if (values.element_count() * groups.shape[0] * groups.shape[1] != groups.element_count()) {
        throw scale.record["shape"].must_be("that of one number for each matrix");
    }
    if (divides) {
        values = with_values(std::move(values), [](float divisor) { return 1 / divisor; });
    }
    const Tensor unscaled = unscaled_nvfp4(std::move(name), byte_tensor(pairs), groups);
    Tensor matrix =
        with_scales(unscaled, std::move(values), {unscaled.shape[1], unscaled.shape[0]});
    if (matrix.shape[0] != columns) {
        return picked_columns(widened_to_f32(std::move(matrix)), columns, std::identity());
    }
    return matrix;
}

} // namespace backplane
