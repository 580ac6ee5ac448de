// A slab of each weight type: how its quants are scaled, and its weights as an operand.
#pragma once

#include "quants.cuh"

namespace backplane::cuda {

// weight = scale * (quant - zero) + offset
struct Scaling {
    float scale;
    float offset;
};

// One word: the scales of both rows.
template <bp_type Type, int Bits>
struct SymmetricSlab : QuantizedSlab<Type, Bits, 1 << (Bits - 1)> {
    BP_DEVICE Scaling scaling(int row, int /*pair*/) const {
        return {this->half_of(this->own.words[this->kScaleWord], row), 0};
    }
};

// One word: the scales of both rows as BF16, since they are powers of two beyond the range of f16.
struct PowerSlab : QuantizedSlab<BP_TYPE_MXFP4, 4, 0> {
    BP_DEVICE Scaling scaling(int row, int /*pair*/) const {
        const uint32_t word = own.words[kScaleWord];
        return {__uint_as_float(row == 0 ? word << 16 : word & 0xffff0000), 0};
    }
};

// A word for each row: its scale and its offset.
template <bp_type Type, int Bits>
struct AffineSlab : QuantizedSlab<Type, Bits, 0> {
    BP_DEVICE Scaling scaling(int row, int /*pair*/) const {
        const uint32_t word = this->own.words[this->kScaleWord + row];
        return {this->half_of(word, 0), this->half_of(word, 1)};
    }
};

// One word: factor and minimum of the upper row, then of the lower. A shared word for each row has
// the scales of those two.
template <bp_type Type, int Bits>
struct AffineSuperSlab : QuantizedSlab<Type, Bits, 0> {
    BP_DEVICE Scaling scaling(int row, int /*pair*/) const {
        const uint32_t scales = row == 0 ? this->shared.x : this->shared.y;
        const half2 factors = byte_pair(this->own.words[this->kScaleWord], row, 0);
        return {this->half_of(scales, 0) * __low2float(factors),
                -this->half_of(scales, 1) * __high2float(factors)};
    }
};

// Likewise, but each 16 columns have a byte, with the factor in its low half.
struct NarrowAffineSuperSlab : QuantizedSlab<BP_TYPE_Q2_K, 2, 0> {
    BP_DEVICE Scaling scaling(int row, int pair) const {
        const uint32_t scales = row == 0 ? shared.x : shared.y;
        const auto nibble = [&](int shift) {
            const half2 both = byte_pair(own.words[kScaleWord] >> shift & 0x0f0f0f0f, row, 0);
            return half_of(as_word(both), pair / 8);
        };
        return {half_of(scales, 0) * nibble(0), -half_of(scales, 1) * nibble(4)};
    }
};

// One word: a factor for each 16 columns of the upper row, then of the lower, made unsigned. The
// shared word has the scales of both rows.
template <bp_type Type, int Bits>
struct SymmetricSuperSlab : QuantizedSlab<Type, Bits, 1 << (Bits - 1)> {
    BP_DEVICE Scaling scaling(int row, int pair) const {
        const half2 factors = byte_pair(this->own.words[this->kScaleWord], row, 128);
        const int group = Type == BP_TYPE_IQ4_XS ? 0 : pair / 8; // it has one for all 32
        return {this->half_of(this->shared.x, row) * this->half_of(as_word(factors), group), 0};
    }
};

// The elements of the upper row in their order, then those of the lower. They are too many to keep
// in registers, and are loaded as they are used. Skipping the L1 cache is faster for one token, and
// slower for a prompt.
template <bp_type Type, bool SkipsL1>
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
        const uint4 four = SkipsL1 ? load_four_once(from) : __ldg(from);
        return index % 4 == 0 ? four.x : index % 4 == 1 ? four.y : index % 4 == 2 ? four.z : four.w;
    }

    BP_DEVICE float2 floats(int row, int pair) const {
        const int index = row * kLanePairs + pair;
        if constexpr (Type == BP_TYPE_F32) {
            return {__uint_as_float(word(2 * index)), __uint_as_float(word(2 * index + 1))};
        } else if constexpr (Type == BP_TYPE_BF16) {
            return {__uint_as_float(word(index) << 16), __uint_as_float(word(index) & 0xffff0000)};
        } else {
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

// Likewise, but quants still have their excess and lack their scaling.
template <class Slab>
BP_DEVICE uint4 unscaled_fragment(const Slab &slab, int step) {
    if constexpr (Slab::kIsQuantized) {
        return {slab.biased(0, 2 * step), slab.biased(1, 2 * step), slab.biased(0, 2 * step + 1),
                slab.biased(1, 2 * step + 1)};
    } else {
        return fragment(slab, step);
    }
}

// Calls body with a slab of that type.
template <bool FloatsSkipL1 = false, class Body>
BP_DEVICE void with_slab_type(bp_type type, Body body) {
    switch (type) {
    case BP_TYPE_Q4_0:
        return body(SymmetricSlab<BP_TYPE_Q4_0, 4>{});
    case BP_TYPE_Q4_1:
        return body(AffineSlab<BP_TYPE_Q4_1, 4>{});
    case BP_TYPE_Q5_0:
        return body(SymmetricSlab<BP_TYPE_Q5_0, 5>{});
    case BP_TYPE_Q5_1:
        return body(AffineSlab<BP_TYPE_Q5_1, 5>{});
    case BP_TYPE_Q8_0:
        return body(SymmetricSlab<BP_TYPE_Q8_0, 8>{});
    case BP_TYPE_IQ4_NL:
        return body(SymmetricSlab<BP_TYPE_IQ4_NL, 4>{});
    case BP_TYPE_MXFP4:
        return body(PowerSlab{});
    case BP_TYPE_Q2_K:
        return body(NarrowAffineSuperSlab{});
    case BP_TYPE_Q3_K:
        return body(SymmetricSuperSlab<BP_TYPE_Q3_K, 3>{});
    case BP_TYPE_IQ4_XS:
        return body(SymmetricSuperSlab<BP_TYPE_IQ4_XS, 4>{});
    case BP_TYPE_Q4_K:
        return body(AffineSuperSlab<BP_TYPE_Q4_K, 4>{});
    case BP_TYPE_Q5_K:
        return body(AffineSuperSlab<BP_TYPE_Q5_K, 5>{});
    case BP_TYPE_Q6_K:
        return body(SymmetricSuperSlab<BP_TYPE_Q6_K, 6>{});
    case BP_TYPE_F16:
        return body(FloatSlab<BP_TYPE_F16, FloatsSkipL1>{});
    case BP_TYPE_BF16:
        return body(FloatSlab<BP_TYPE_BF16, FloatsSkipL1>{});
    default:
        return body(FloatSlab<BP_TYPE_F32, FloatsSkipL1>{});
    }
}

} // namespace backplane::cuda
