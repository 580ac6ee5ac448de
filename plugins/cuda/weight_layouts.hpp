// How each weight type lies on the card. kernels/quants.cuh has the inside of a slab.
//
// A matrix is repacked into tiles of 16 rows, the height of a tensor-core operand, and a tile is a
// run of slabs of 128 columns. The scales that several lanes share follow its last slab. In a stack
// of experts, each matrix begins a new tile.
#pragma once

#include <bit>
#include <cstdint>

#include "backplane/formats.hpp"

namespace backplane::cuda {

constexpr uint32_t kWarpSize = 32;
constexpr uint32_t kTileRows = 16;
constexpr uint32_t kSlabColumns = 128;

// Types that differ only in how many columns share a scale have one layout, and so one set of
// kernels. A layout is named by one of its types.
constexpr bp_type layout_of(bp_type type) {
    const formats::Format format = formats::format_of(type);
    if (format.family == formats::Family::kFloat && format.bits == 8) {
        return BP_TYPE_FP8_128;
    }
    if (format.has_tiny_factors()) {
        return BP_TYPE_NVFP4_256;
    }
    if (format.scaling == formats::Scaling::kZeroPoint) {
        return BP_TYPE_INT4_128;
    }
    return type == BP_TYPE_TQ2_0 ? bp_type{BP_TYPE_Q2_0} : type;
}

// Returns the bytes that a row has after the last slab for each block. A block of a layout with
// only one f16 scale and 32 weights has none, since its lane keeps that.
constexpr uint32_t block_scale_bytes(bp_type layout) {
    const formats::Format format = formats::format_of(layout);
    return format.has_single_scale() ? 4 : format.length > 32 ? 2 * format.half_scales() : 0;
}

constexpr uint32_t kWholeRow = 31;

// 32 << this many columns share those bytes. A type that has no scale gets one for each row.
constexpr uint32_t scale_shift(bp_type type) {
    const formats::Format format = formats::format_of(type);
    return format.has_single_scale() || format.half_scales() != 0
               ? std::countr_zero(format.length / 32)
               : kWholeRow;
}

// Returns the bits that a lane has for the 32 weights of one row, with the scales that it keeps.
constexpr uint32_t lane_row_bits(bp_type layout) {
    const formats::Format format = formats::format_of(layout);
    if (format.family == formats::Family::kCodebook) {
        const formats::CodebookFormat book = formats::codebook_format_of(layout);
        return 32 / book.entry_length * book.index_bits + book.sign_bits +
               format.parts() * book.factor_bits;
    }
    if (format.family == formats::Family::kTernary) {
        return 52;
    }
    const bool keeps_scales = format.has_factors() || format.has_tiny_factors() ||
                              (format.length == 32 && format.scaling != formats::Scaling::kNone);
    return 32 * format.bits + (format.scaling == formats::Scaling::kAffine ? 32
                               : keeps_scales                              ? 16
                                                                           : 0);
}

// Those bits are whole words, then half a word, and then a tail of a nibble or a byte.
struct RowParts {
    int words;
    int half_bits;
    int tail_bits;
};

constexpr RowParts row_parts(bp_type layout) {
    const int rest = static_cast<int>(lane_row_bits(layout) % 32);
    const int half_bits = rest > 8 ? 16 : 0;
    return {static_cast<int>(lane_row_bits(layout) / 32), half_bits,
            rest <= half_bits       ? 0
            : rest - half_bits <= 4 ? 4
                                    : 8};
}

constexpr uint32_t slab_bytes(bp_type layout) {
    const RowParts parts = row_parts(layout);
    return 2 * kWarpSize * (32 * parts.words + parts.half_bits + parts.tail_bits) / 8;
}

// What a slab needs to find its scales.
struct TileShape {
    uint32_t slab_count;
    uint32_t scale_shift;
};

constexpr uint32_t tile_bytes(bp_type type, uint32_t columns) {
    const bp_type layout = layout_of(type);
    const uint32_t slab_count = (columns + kSlabColumns - 1) / kSlabColumns;
    const uint32_t blocks = ((4 * slab_count - 1) >> scale_shift(type)) + 1;
    const uint32_t bytes =
        slab_count * slab_bytes(layout) + blocks * kTileRows * block_scale_bytes(layout);
    return (bytes + 127) / 128 * 128;
}

} // namespace backplane::cuda
