// A slab of each weight type: how its quants are scaled, and its weights as an operand.
#pragma once

#include <type_traits>

#include "quants.cuh"

namespace backplane::cuda {

// weight = scale * (quant - zero) + offset
struct Scaling {
    float scale;
    float offset;
};

// The words after a lane's quants hold, for each kind of scaling:
//
//   kHalf          one word with the scales of both rows
//   kPower         the same as BF16, since they are powers of two beyond the range of f16
//   kAffine        a word for each row, with its scale and its offset
//   kSuper         one word with a factor for each 16 columns of the upper row, then of the lower,
//                  made unsigned. The shared word has the scales of both rows
//   kSuperAffine   one word with the factor and minimum of the upper row, then of the lower. A
//                  shared word for each row has the scales of those two
//   kSuperNibbles  the same, but each 16 columns have a byte, with the factor in its low half
template <bp_type Type>
struct QuantizedSlab : SlabQuants<Type> {
    using Quants = SlabQuants<Type>;
    static constexpr formats::Scaling kScaling = formats::format_of(Type).scaling;

    BP_DEVICE Scaling scaling(int row, int pair) const {
        constexpr bool kIsAffine = kScaling == formats::Scaling::kAffine;
        const uint32_t word = this->own.words[Quants::kScaleWord + (kIsAffine ? row : 0)];
        if constexpr (kScaling == formats::Scaling::kHalf) {
            return {Quants::half_of(word, row), 0};
        } else if constexpr (kScaling == formats::Scaling::kPower) {
            return {__uint_as_float(row == 0 ? word << 16 : word & 0xffff0000), 0};
        } else if constexpr (kIsAffine) {
            return {Quants::half_of(word, 0), Quants::half_of(word, 1)};
        } else if constexpr (kScaling == formats::Scaling::kSuper) {
            const half2 factors = byte_pair(word, row, 128);
            const int part = Quants::kScaledPairs == kLanePairs ? 0 : pair / 8;
            return {Quants::half_of(this->shared.x, row) * Quants::half_of(as_word(factors), part),
                    0};
        } else if constexpr (kScaling == formats::Scaling::kSuperAffine) {
            const uint32_t scales = row == 0 ? this->shared.x : this->shared.y;
            const half2 factors = byte_pair(word, row, 0);
            return {Quants::half_of(scales, 0) * __low2float(factors),
                    -Quants::half_of(scales, 1) * __high2float(factors)};
        } else {
            static_assert(kScaling == formats::Scaling::kSuperNibbles);
            const uint32_t scales = row == 0 ? this->shared.x : this->shared.y;
            const auto nibble = [&](int shift) {
                const half2 both = byte_pair(word >> shift & 0x0f0f0f0f, row, 0);
                return Quants::half_of(as_word(both), pair / 8);
            };
            return {Quants::half_of(scales, 0) * nibble(0),
                    -Quants::half_of(scales, 1) * nibble(4)};
        }
    }
};

// A slab of floats takes many registers, so kernels load its words as they use them.
enum class FloatLoads {
    kCached,
    kOnce, // past the L1 cache, which is faster for one token and on Hopper's large matmul
};

// The elements of the upper row in their order, then those of the lower.
template <bp_type Type, FloatLoads Loads>
struct FloatSlab {
    static constexpr bool kIsQuantized = false;
    static constexpr bp_type kType = Type;
    static constexpr SlabSize kSize = slab_size(Type);
    static constexpr int kWords = kSize.own / (4 * kWarpSize);
    static constexpr int kScaledPairs = kLanePairs;

    const uint4 *planes;

    static BP_DEVICE Scaling scaling(int /*row*/, int /*pair*/) { return {1, 0}; }

    BP_DEVICE void load(const std::byte *tile, uint32_t slab, uint32_t /*slab_count*/) {
        planes = reinterpret_cast<const uint4 *>(tile + slab * kSize.own) + lane_index();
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

template <bp_type Type, FloatLoads Loads>
using SlabOf =
    std::conditional_t<formats::is_quantized(Type), QuantizedSlab<Type>, FloatSlab<Type, Loads>>;

// Calls body with a slab of that type. The plugin declines types that are not in the table.
template <FloatLoads Loads = FloatLoads::kCached, class Body>
BP_DEVICE void with_slab_type(bp_type type, Body body) {
    switch (type) {
#define BP_ROW(TYPE, ...)                                                                          \
    case BP_TYPE_##TYPE:                                                                           \
        return body(SlabOf<BP_TYPE_##TYPE, Loads>{});
        BP_FIRST_FORMATS(BP_ROW)
#undef BP_ROW
    }
    __builtin_unreachable();
}

} // namespace backplane::cuda
