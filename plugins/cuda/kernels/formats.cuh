// A slab of each weight type: how its quants are scaled, and its weights as an operand.
#pragma once

#include "byte_slabs.cuh"

namespace backplane::cuda {

// Returns the first or the second two bytes of a word, which are FP8, as f16.
BP_DEVICE half2 widened_fp8(uint32_t word, int index) {
#if __CUDA_ARCH__ >= 890
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
        : "=r"(pair)
        : "h"(static_cast<uint16_t>(word >> 16 * index)));
    return as_half2(pair);
#else
    // In the places that an f16 has them, the bits make a number that is 256 times too small.
    const uint32_t high = __byte_perm(word, 0, index == 0 ? 0x1404 : 0x3424);
    return __hmul2(as_half2(insert(high >> 1, 0x3f803f80, high & 0x80008000)),
                   __float2half2_rn(256));
#endif
}

// The scale of a block of zeros can be anything, and must stay finite as f16.
BP_DEVICE float finite_scale(float scale) {
    return fminf(fmaxf(scale, -kScaledBound), kScaledBound);
}

// The words after a lane's quants hold, for each kind of scaling:
//
//   kHalf          one word with the scales of both rows. For longer blocks it is the shared one
//   kPower         the same as BF16, since they are powers of two beyond the range of f16
//   kAffine        a word for each row, with its scale and its offset
//   kSuper         one word with a factor for each 16 columns of the upper row, then of the lower,
//                  made unsigned. The shared word has the scales of both rows
//   kSuperAffine   one word with the factor and minimum of the upper row, then of the lower. A
//                  shared word for each row has the scales of those two
//   kSuperNibbles  the same, but each 16 columns have a byte, with the factor in its low half
//   kZeroPoint     nothing. A shared word for each row has its scale and its zero point
//   kSingleTiny    one word with a factor for each 16 columns of the upper row, then of the lower.
//                  The shared words are the rows' scales
template <bp_type Type>
struct QuantizedSlab : SlabQuants<Type> {
    using Quants = SlabQuants<Type>;
    static constexpr formats::Scaling kScaling = formats::format_of(Type).scaling;

    BP_DEVICE Scaling scaling(int row, int pair) const {
        constexpr bool kIsAffine = kScaling == formats::Scaling::kAffine;
        uint32_t word = this->shared.x;
        if constexpr (Quants::kWords > Quants::kScaleWord) {
            word = this->own.words[Quants::kScaleWord + (kIsAffine ? row : 0)];
        }
        [[maybe_unused]] const uint32_t scales = row == 0 ? this->shared.x : this->shared.y;
        if constexpr (kScaling == formats::Scaling::kHalf) {
            return {half_of(word, row), 0};
        } else if constexpr (kScaling == formats::Scaling::kPower) {
            return {__uint_as_float(row == 0 ? word << 16 : word & 0xffff0000), 0};
        } else if constexpr (kIsAffine) {
            return {half_of(word, 0), half_of(word, 1)};
        } else if constexpr (kScaling == formats::Scaling::kSuper) {
            const half2 factors = byte_pair(word, row, 128);
            const int part = Quants::kScaledPairs == kLanePairs ? 0 : pair / 8;
            return {half_of(this->shared.x, row) * half_of(as_word(factors), part), 0};
        } else if constexpr (kScaling == formats::Scaling::kSuperAffine) {
            const half2 factors = byte_pair(word, row, 0);
            return {half_of(scales, 0) * __low2float(factors),
                    -half_of(scales, 1) * __high2float(factors)};
        } else if constexpr (kScaling == formats::Scaling::kZeroPoint) {
            return {half_of(scales, 0), -half_of(scales, 0) * half_of(scales, 1)};
        } else if constexpr (kScaling == formats::Scaling::kSingleTiny) {
            // Without its sign and in the place of an f16, a factor is 256 times too small.
            const uint32_t factors = __byte_perm(word, 0, row == 0 ? 0x4140 : 0x4342) << 7;
            return {finite_scale(128 * __uint_as_float(scales) * half_of(factors, pair / 8)), 0};
        } else {
            static_assert(kScaling == formats::Scaling::kSuperNibbles);
            const auto nibble = [&](int shift) {
                const half2 both = byte_pair(word >> shift & 0x0f0f0f0f, row, 0);
                return half_of(as_word(both), pair / 8);
            };
            return {half_of(scales, 0) * nibble(0), -half_of(scales, 1) * nibble(4)};
        }
    }
};

// A word has four columns, and the upper and the lower row take turns. Four words are so a left
// operand of FP8.
struct Fp8Slab {
    static constexpr bool kIsQuantized = false;
    static constexpr bp_type kType = BP_TYPE_FP8_128;
    static constexpr int kWords = 16;

    LaneWords<kWords> own;
    uint2 shared;

    BP_DEVICE void load(const std::byte *tile, uint32_t slab, TileShape shape) {
        own.load(tile + slab * kSlabBytes<kType>);
        shared = load_block_scales<kType>(tile, slab, shape);
    }

    BP_DEVICE float scale(int row) const {
        return finite_scale(__uint_as_float(row == 0 ? shared.x : shared.y));
    }

    BP_DEVICE half2 quants(int row, int pair) const {
        return widened_fp8(own.words[pair / 2 * 2 + row], pair % 2);
    }

    BP_DEVICE float2 floats(int row, int pair) const {
        const float2 both = __half22float2(quants(row, pair));
        return {both.x * scale(row), both.y * scale(row)};
    }
};

// A slab of wider floats takes many registers, so kernels load its words as they use them.
enum class FloatLoads {
    kCached,
    kOnce, // past the L1 cache, which is faster for one token and on Hopper's large matmul
};

// The elements of the upper row in their order, then those of the lower.
template <bp_type Type, FloatLoads Loads>
struct FloatSlab {
    static constexpr bool kIsQuantized = false;
    static constexpr bp_type kType = Type;
    static constexpr int kWords = kSlabBytes<Type> / (4 * kWarpSize);

    const uint4 *planes;

    BP_DEVICE void load(const std::byte *tile, uint32_t slab, TileShape /*shape*/) {
        planes = reinterpret_cast<const uint4 *>(tile + slab * kSlabBytes<Type>) + lane_index();
    }

    BP_DEVICE uint32_t word(int index) const {
        const uint4 *from = planes + index / 4 * kWarpSize;
        const uint4 four = Loads == FloatLoads::kOnce ? load_four_once(from) : __ldg(from);
        return index % 4 == 0 ? four.x : index % 4 == 1 ? four.y : index % 4 == 2 ? four.z : four.w;
    }

    BP_DEVICE float2 floats(int row, int pair) const {
        const int index = row * kLanePairs + pair;
        if constexpr (Type == BP_TYPE_F32) {
            return {__uint_as_float(word(2 * index)), __uint_as_float(word(2 * index + 1))};
        } else if constexpr (Type == BP_TYPE_BF16) {
            return {__uint_as_float(word(index) << 16), __uint_as_float(word(index) & 0xffff0000)};
        } else {
            static_assert(Type == BP_TYPE_F16);
            return __half22float2(as_half2(word(index)));
        }
    }
};

// Two weights, exactly.
template <class Slab>
BP_DEVICE float2 exact_pair(const Slab &slab, int row, int pair) {
    if constexpr (Slab::kIsQuantized) {
        const auto [scale, offset] = slab.scaling(row, pair);
        const float2 integers = __half22float2(slab.integers(row, pair));
        return {scale * integers.x + offset, scale * integers.y + offset};
    } else {
        return slab.floats(row, pair);
    }
}

// Two weights, as f16.
template <class Slab>
BP_DEVICE uint32_t rounded_pair(const Slab &slab, int row, int pair) {
    if constexpr (Slab::kIsQuantized) {
        const auto [scale, offset] = slab.scaling(row, pair);
        return as_word(
            __hfma2(slab.integers(row, pair), __float2half2_rn(scale), __float2half2_rn(offset)));
    } else if constexpr (std::is_same_v<Slab, Fp8Slab>) {
        return as_word(__hmul2(slab.quants(row, pair), __float2half2_rn(slab.scale(row))));
    } else if constexpr (Slab::kType == BP_TYPE_F16) {
        return slab.word(row * kLanePairs + pair);
    } else {
        return as_word(__float22half2_rn(slab.floats(row, pair)));
    }
}

// A slab is multiplied in 8 steps of 16 columns.
constexpr int kSlabSteps = 8;

// The left operand of one step.
template <class Slab>
BP_DEVICE uint4 fragment(const Slab &slab, int step) {
    return {rounded_pair(slab, 0, 2 * step), rounded_pair(slab, 1, 2 * step),
            rounded_pair(slab, 0, 2 * step + 1), rounded_pair(slab, 1, 2 * step + 1)};
}

template <class Slab, int Steps>
BP_DEVICE void expand(const Slab &slab, int first_step, uint4 (&left)[Steps]) {
    BP_UNROLL
    for (int step = 0; step < Steps; ++step) {
        left[step] = fragment(slab, first_step + step);
    }
}

template <bp_type Layout, FloatLoads Loads>
BP_DEVICE auto slab_of() {
    constexpr formats::Format kFormat = formats::format_of(Layout);
    if constexpr (kFormat.family == formats::Family::kFloat) {
        return std::conditional_t<kFormat.bits == 8, Fp8Slab, FloatSlab<Layout, Loads>>{};
    } else if constexpr (kFormat.family == formats::Family::kCodebook) {
        return CodebookSlab<Layout>{};
    } else if constexpr (kFormat.family == formats::Family::kTernary) {
        return TernarySlab<Layout>{};
    } else if constexpr (kFormat.bits == 1) {
        return BitSlab<Layout>{};
    } else {
        return QuantizedSlab<Layout>{};
    }
}

template <bp_type Layout, FloatLoads Loads = FloatLoads::kCached>
using SlabOf = decltype(slab_of<Layout, Loads>());

// Calls body with a slab of that layout. The plugin declines types that are not in the table.
template <FloatLoads Loads = FloatLoads::kCached, class Body>
BP_DEVICE void with_slab_type(bp_type layout, Body body) {
    switch (layout) {
#define BP_ROW(TYPE, ...)                                                                          \
    case BP_TYPE_##TYPE:                                                                           \
        if constexpr (layout_of(BP_TYPE_##TYPE) == BP_TYPE_##TYPE) {                               \
            return body(SlabOf<BP_TYPE_##TYPE, Loads>{});                                          \
        }                                                                                          \
        break;
        BP_FORMATS(BP_ROW)
#undef BP_ROW
    }
    __builtin_unreachable();
}

} // namespace backplane::cuda
