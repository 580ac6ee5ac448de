// From the strips that the CPU lends into slabs. backplane/strips.hpp has their layout.
#pragma once

#include "backplane/strips.hpp"
#include "packing.cuh"

namespace backplane::cuda {

// Returns what formats::four_quants gave for that step.
template <int Bits>
BP_DEVICE uint32_t strip_step(const strips::Quants<Bits> &quants, uint32_t row, int step) {
    const auto bits = [&](int plane, int first, int count) {
        return formats::field(quants.planes[plane].words[row], first, count);
    };
    if constexpr (Bits == 8) {
        return quants.planes[step].words[row];
    } else if constexpr (Bits == 6) {
        const int first = step / 4 * 3;
        return step % 4 < 3
                   ? bits(first + step % 4, 0, 6)
                   : bits(first, 6, 2) | bits(first + 1, 6, 2) << 2 | bits(first + 2, 6, 2) << 4;
    } else if constexpr (Bits == 5) {
        return bits(step % 4, step / 4 * 4, 4) | bits(4, step, 1) << 4;
    } else if constexpr (Bits == 4) {
        return bits(step % 4, step / 4 * 4, 4);
    } else if constexpr (Bits == 3) {
        return step < 6 ? bits(step / 2, step % 2 == 0 ? 3 : 0, 3)
                        : bits(step - 6, 6, 2) | bits(2, step, 1) << 2;
    } else {
        static_assert(Bits == 2);
        return bits(step / 4, step % 4 * 2, 2);
    }
}

// The host offers no strips of such a type.
template <bp_type Type>
    requires(!takes_strips(Type))
BP_DEVICE void pack_strip(const RepackArguments &, uint32_t, uint32_t, uint32_t, std::byte *) {}

// Does what `pack` does.
template <bp_type Type>
    requires(takes_strips(Type))
BP_DEVICE void pack_strip(const RepackArguments &args, uint32_t strip, uint32_t row,
                          uint32_t column, std::byte *tile) {
    constexpr formats::Format kFormat = formats::format_of(Type);
    const auto *blocks = reinterpret_cast<const strips::StripBlock<Type> *>(args.source);
    const auto &block = blocks[strip * (args.columns / kFormat.length) + column / kFormat.length];
    const int group = column % kFormat.length / 32;
    const uint32_t at = row % strips::kStripRows;

    LaneQuants quants;
    BP_UNROLL
    for (int step = 0; step < strips::kGroupSteps; ++step) {
        quants.fours[step] = strip_step(block.groups[group], at, step);
    }
    uint32_t scales = 0;
    if constexpr (kFormat.scaling == formats::Scaling::kHalf) {
        scales = block.scales[at];
    } else if constexpr (kFormat.scaling == formats::Scaling::kAffine) {
        scales = block.scales[at] | uint32_t{block.offsets[at]} << 16;
    } else if constexpr (kFormat.scaling == formats::Scaling::kPower) {
        scales = uint32_t{block.exponents[at]} << 7;
    } else if constexpr (kFormat.scaling == formats::Scaling::kSuper) {
        constexpr int kParts = formats::format_of(Type).parts();
        const int second = kParts == 2 ? block.factors[kParts * group + kParts - 1][at] : 0;
        scales = (block.factors[kParts * group][at] + 128) | (second + 128) << 8;
    } else if constexpr (kFormat.scaling == formats::Scaling::kSuperAffine) {
        scales = block.factors[group][at] | block.minimums[group][at] << 8;
    } else {
        scales = block.factors_and_minimums[2 * group][at] |
                 block.factors_and_minimums[2 * group + 1][at] << 8;
    }
    pack_fields(quants, scales, LanePlace<SlabOf<Type>>(tile, row, column));

    if constexpr (block_scale_bytes(Type) == 4) {
        const uint32_t both = block.scales[at] | uint32_t{block.minimum_scales[at]} << 16;
        pack_block_scales<Type>(args, both, row, column, tile);
    } else if constexpr (block_scale_bytes(Type) == 2) {
        pack_block_scales<Type>(args, block.scales[at], row, column, tile);
    }
}

} // namespace backplane::cuda
