// The inside of a slab, for each weight type.
//
// Lane 4q + t holds columns 32t to 32t + 31 of rows q and q + 8: its upper and lower row. Its words
// lie in planes, so that a warp's loads are contiguous: 16 bytes a lane while there are four words
// left, and then 4. First come the quants of both rows, then the words that scale them.
#pragma once

#include "operand.cuh"

namespace backplane::cuda {

template <int Count>
struct LaneWords {
    uint32_t words[Count];

    static constexpr int kWide = Count / 4;

    BP_DEVICE void load(const std::byte *slab) {
        BP_UNROLL
        for (int i = 0; i < kWide; ++i) {
            asm("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                : "=r"(words[4 * i]), "=r"(words[4 * i + 1]), "=r"(words[4 * i + 2]),
                  "=r"(words[4 * i + 3])
                : "l"(slab + offset(4 * i, lane_index())));
        }
        BP_UNROLL
        for (int i = 4 * kWide; i < Count; ++i) {
            asm("ld.global.nc.L1::no_allocate.u32 %0, [%1];"
                : "=r"(words[i])
                : "l"(slab + offset(i, lane_index())));
        }
    }

    static BP_DEVICE uint32_t offset(int word, uint32_t lane) {
        return word < 4 * kWide ? (word / 4 * kWarpSize + lane) * 16 + word % 4 * 4
                                : (word * kWarpSize + lane) * 4;
    }
};

// weight = scale * (quant - zero) + offset
struct Scaling {
    float scale;
    float offset;
};

// A word of quants has those of even columns in its low half and their odd neighbours in its high
// half. One mask then yields a pair, and setting 0x6400 in each half makes it the f16 1024 + quant.
//
//   low bits   word `pair / 4` of the row's four, at bit 4 * (pair % 4)
//   5th bit    the row's one further word, at bit `pair`
//   top 2      word `pair / 8` of the row's two further ones, at bit 2 * (pair % 8)
//   8 bits     word `pair / 2` of the row's eight, at bit 8 * (pair % 2), made unsigned
template <bp_type Type, int Bits, int Zero>
struct QuantizedSlab {
    static constexpr bool kIsQuantized = true;
    static constexpr bp_type kType = Type;
    static constexpr int kBits = Bits;
    static constexpr int kZero = Zero;
    static constexpr SlabSize kSize = slab_size(Type);
    static constexpr int kWords = kSize.own / (4 * kWarpSize);
    static constexpr int kScaleWord = 2 * Bits;

    LaneWords<kWords> own;
    uint2 shared; // the scales of a super-block; for each quad, the same in two slabs

    static BP_DEVICE size_t shared_offset(uint32_t slab, uint32_t slab_count, uint32_t quad) {
        return slab_count * kSize.own + slab / 2 * kSize.shared + quad * (kSize.shared / 8);
    }

    BP_DEVICE void load(const std::byte *tile, uint32_t slab, uint32_t slab_count) {
        own.load(tile + slab * kSize.own);
        const std::byte *scales = tile + shared_offset(slab, slab_count, quad_index());
        if constexpr (kSize.shared == 64) {
            shared = __ldg(reinterpret_cast<const uint2 *>(scales));
        } else if constexpr (kSize.shared == 32) {
            shared.x = __ldg(reinterpret_cast<const uint32_t *>(scales));
        }
    }

    // quant - Zero, exactly.
    BP_DEVICE half2 integers(int row, int pair) const {
        if constexpr (Bits == 8) {
            const uint32_t word = own.words[8 * row + pair / 2];
            return minus_zero(__byte_perm(word, 0x64, pair % 2 == 0 ? 0x4240 : 0x4341));
        } else if constexpr (Bits == 4) {
            // Odd pairs are taken where they lie, 16 times too large, which saves a shift.
            const uint32_t word = own.words[4 * row + pair / 4] >> (pair % 4 / 2 * 8);
            if (pair % 2 == 0) {
                return minus_zero(insert(word, 0x000f000f, 0x64006400));
            }
            return __hfma2(as_half2(insert(word, 0x00f000f0, 0x64006400)),
                           __float2half2_rn(1.0f / 16), __float2half2_rn(-64 - Zero));
        } else {
            constexpr int kTop = Bits - 4;
            const uint32_t low = own.words[4 * row + pair / 4] >> (pair % 4 * 4);
            const uint32_t top = own.words[8 + kTop * row + pair * kTop / 16];
            const int at = pair * kTop % 16;
            const uint32_t moved = at >= 4 ? top >> (at - 4) : top << (4 - at);
            return minus_zero(insert(moved, kTop == 1 ? 0x00100010 : 0x00300030,
                                     insert(low, 0x000f000f, 0x64006400)));
        }
    }

    static BP_DEVICE half2 minus_zero(uint32_t biased) {
        return __hsub2(as_half2(biased), __float2half2_rn(1024 + Zero));
    }

    // (bits & mask) | others, as the one instruction that the compiler does not find.
    static BP_DEVICE uint32_t insert(uint32_t bits, uint32_t mask, uint32_t others) {
        uint32_t result;
        asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(others));
        return result;
    }

    static BP_DEVICE float half_of(uint32_t word, int index) {
        return index == 0 ? __low2float(as_half2(word)) : __high2float(as_half2(word));
    }
};

// One word: the scales of both rows.
template <bp_type Type, int Bits>
struct SymmetricSlab : QuantizedSlab<Type, Bits, 1 << (Bits - 1)> {
    BP_DEVICE Scaling scaling(int row, int /*pair*/) const {
        return {this->half_of(this->own.words[this->kScaleWord], row), 0};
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
        const half2 factors = __hsub2(as_half2(__byte_perm(this->own.words[this->kScaleWord], 0x64,
                                                           row == 0 ? 0x4140 : 0x4342)),
                                      __float2half2_rn(1024));
        return {this->half_of(scales, 0) * __low2float(factors),
                -this->half_of(scales, 1) * __high2float(factors)};
    }
};

// One word: the two factors of the upper row, then of the lower, made unsigned. The shared word has
// the scales of both rows.
struct SymmetricSuperSlab : QuantizedSlab<BP_TYPE_Q6_K, 6, 32> {
    BP_DEVICE Scaling scaling(int row, int pair) const {
        const half2 factors =
            __hsub2(as_half2(__byte_perm(own.words[kScaleWord], 0x64, row == 0 ? 0x4140 : 0x4342)),
                    __float2half2_rn(1024 + 128));
        return {half_of(shared.x, row) * half_of(as_word(factors), pair / 8), 0};
    }
};

// The elements of the upper row in their order, then those of the lower. They are too many to keep
// in registers, and are loaded as they are used.
template <bp_type Type>
struct FloatSlab {
    static constexpr bool kIsQuantized = false;
    static constexpr bp_type kType = Type;
    static constexpr SlabSize kSize = slab_size(Type);
    static constexpr int kWords = kSize.own / (4 * kWarpSize);

    const uint4 *planes;

    BP_DEVICE void load(const std::byte *tile, uint32_t slab, uint32_t /*slab_count*/) {
        planes = reinterpret_cast<const uint4 *>(tile + slab * kSize.own) + lane_index();
    }

    BP_DEVICE uint32_t word(int index) const {
        const uint4 four = __ldg(planes + index / 4 * kWarpSize);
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

// Calls body with a slab of that type.
template <class Body>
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
    case BP_TYPE_Q4_K:
        return body(AffineSuperSlab<BP_TYPE_Q4_K, 4>{});
    case BP_TYPE_Q5_K:
        return body(AffineSuperSlab<BP_TYPE_Q5_K, 5>{});
    case BP_TYPE_Q6_K:
        return body(SymmetricSuperSlab{});
    case BP_TYPE_F16:
        return body(FloatSlab<BP_TYPE_F16>{});
    case BP_TYPE_BF16:
        return body(FloatSlab<BP_TYPE_BF16>{});
    default:
        return body(FloatSlab<BP_TYPE_F32>{});
    }
}

} // namespace backplane::cuda
