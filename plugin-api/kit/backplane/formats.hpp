// For plugins written in C++: the table of weight formats in blocks.h as constants, and readers for
// the blocks of each type. CUDA kernels can call the readers too. No part of the ABI.
#pragma once

#include <array>
#include <cstring>

#include "backplane/blocks.h"

#define BP_READER BP_ANYWHERE inline __attribute__((always_inline))

namespace backplane::formats {

// The table in blocks.h explains these values, and the fields of Format.
enum class Family { kFloat, kLinear, kLevels, kTernary, kCodebook };
enum class Scaling {
    kNone,
    kHalf,
    kAffine,
    kPower,
    kSuper,
    kSuperAffine,
    kSuperNibbles,
    kSuperOdd,
    kZeroPoint,
    kSingle,
    kTiny,
    kSingleTiny
};
using Levels = std::array<int8_t, 16>;

struct Format {
    uint32_t length = 0; // 0 for a type that the table does not have
    Family family{};
    int bits = 0;
    int zero = 0;
    Scaling scaling{};
    uint32_t group = 0;
    Levels levels{};

    constexpr bool has_levels() const {
        return family == Family::kLevels || family == Family::kCodebook;
    }

    // Returns whether the groups of a block multiply its f16 scale by integers.
    constexpr bool has_factors() const {
        return scaling == Scaling::kSuper || scaling == Scaling::kSuperAffine ||
               scaling == Scaling::kSuperNibbles || scaling == Scaling::kSuperOdd;
    }

    constexpr bool has_tiny_factors() const {
        return scaling == Scaling::kTiny || scaling == Scaling::kSingleTiny;
    }

    constexpr bool has_single_scale() const {
        return scaling == Scaling::kSingle || scaling == Scaling::kSingleTiny;
    }

    constexpr bool has_offset() const {
        return scaling == Scaling::kAffine || scaling == Scaling::kSuperAffine ||
               scaling == Scaling::kSuperNibbles || scaling == Scaling::kZeroPoint;
    }

    // Returns how many f16 numbers scale a block.
    constexpr uint32_t half_scales() const {
        return has_offset() ? 2 : scaling == Scaling::kHalf || has_factors() ? 1 : 0;
    }

    // Returns how many scales each 32 weights have.
    constexpr int parts() const { return group == 16 ? 2 : 1; }
};

constexpr Format format_of(bp_type type) {
    switch (type) {
#define BP_ROW(TYPE, name, Block, length, bytes, family, bits, zero, scaling, group, table)        \
    case BP_TYPE_##TYPE:                                                                           \
        return {length, Family::k##family,  bits, zero, Scaling::k##scaling,                       \
                group,  BP_##table##_LEVELS};
        BP_FORMATS(BP_ROW)
#undef BP_ROW
    }
    return {};
}

constexpr bool is_known(bp_type type) {
    return format_of(type).length != 0;
}

// Returns whether a type has blocks with scales, and so the tolerance of quantized weights.
constexpr bool is_quantized(bp_type type) {
    return format_of(type).scaling != Scaling::kNone;
}

// Returns whether its weights are small integers before they are scaled.
constexpr bool has_integers(bp_type type) {
    return format_of(type).family != Family::kFloat;
}

// Returns whether a type's weights can be as small as an f32. The others end about where f16 does.
constexpr bool has_wide_range(bp_type type) {
    const Format format = format_of(type);
    return type == BP_TYPE_F32 || type == BP_TYPE_BF16 || format.scaling == Scaling::kPower ||
           format.has_single_scale();
}

// A row of BP_CODEBOOK_FORMATS, which explains the fields. codebooks.hpp has the entries.
struct CodebookFormat {
    int entry_length = 0;
    int index_bits = 0;
    int sign_bits = 0;
    int factor_bits = 0;
    int divisor = 1;
};

constexpr CodebookFormat codebook_format_of(bp_type type) {
#define BP_ROW(TYPE, codebook, ...) type == BP_TYPE_##TYPE ? CodebookFormat{__VA_ARGS__}:
    return BP_CODEBOOK_FORMATS(BP_ROW) CodebookFormat{};
#undef BP_ROW
}

#define BP_ROW(TYPE, ...) BP_TYPE_##TYPE,
inline constexpr bp_type kTypes[] = {BP_FORMATS(BP_ROW)};
#undef BP_ROW

// Returns body.operator()<Type>() for this type, or an empty result if the table does not have it.
template <class Body>
auto with_type(bp_type type, Body body) {
    switch (type) {
#define BP_ROW(TYPE, ...)                                                                          \
    case BP_TYPE_##TYPE:                                                                           \
        return body.template operator()<BP_TYPE_##TYPE>();
        BP_FORMATS(BP_ROW)
#undef BP_ROW
    }
    return decltype(body.template operator()<kTypes[0]>())();
}

// Kernels take the weights of a row 32 at a time, and count on these shapes.
constexpr bool fits_kernels(const Format &format) {
    if (format.family == Family::kFloat) {
        return format.scaling == Scaling::kNone ? format.length == 1
                                                : format.bits == 8 && format.length % 32 == 0;
    }
    const bool has_known_groups =
        format.scaling == Scaling::kSuper || format.scaling == Scaling::kSuperOdd
            ? format.group == 16 || format.group == 32
        : format.has_tiny_factors()                ? format.group == 16
        : format.scaling == Scaling::kSuperAffine  ? format.group == 32
        : format.scaling == Scaling::kSuperNibbles ? format.group == 16
                                                   : format.group == format.length;
    return has_known_groups && format.length % (format.has_factors() ? 256 : 32) == 0 &&
           256 % format.length == 0 &&
           (!format.has_levels() || format.bits == 4 || format.bits == 1);
}

template <bp_type Type>
struct BlockOf;

#define BP_ROW(TYPE, name, Struct, length, bytes, ...)                                             \
    template <>                                                                                    \
    struct BlockOf<BP_TYPE_##TYPE> {                                                               \
        static_assert(sizeof(Struct) == (bytes) && fits_kernels(format_of(BP_TYPE_##TYPE)));       \
        using Block = Struct;                                                                      \
    };
BP_FORMATS(BP_ROW)
#undef BP_ROW

// One block of a type, as a file has it.
template <bp_type Type>
using Block = typename BlockOf<Type>::Block;

// ---- Readers

constexpr uint32_t kEachByte = 0x01010101;

// Returns the same bit field of each byte of a word.
BP_READER uint32_t field(uint32_t word, int first_bit, int bit_count) {
    return word >> first_bit & kEachByte * ((1U << bit_count) - 1);
}

// Returns fields i to i + 3 of an array, each in a byte. Fields fill the lowest bits of `Run` bytes
// in turn, then the next bits of those bytes, and so on until the next run begins.
template <int Bits, int Run>
BP_READER uint32_t four_fields(const void *array, int i) {
    static_assert(Run % 4 == 0 || (Run == 1 && Bits <= 2));
    constexpr int kPerByte = 8 / Bits;
    const auto *bytes = static_cast<const uint8_t *>(array) + i / (Run * kPerByte) * Run + i % Run;
    if constexpr (Run == 1 && Bits == 2) {
        const uint32_t halves = *bytes | *bytes << 12;
        return field(halves | halves << 6, 0, 2);
    } else if constexpr (Run == 1) {
        // The product has bit n of these four at the bottom of byte n.
        return (*bytes >> i % 8 & 15) * 0x00204081 & kEachByte;
    } else {
        uint32_t word = 0;
        std::memcpy(&word, bytes, sizeof word);
        return field(word, i / Run % kPerByte * Bits, Bits);
    }
}

// Moves bit j of 8 to the bottom of the nibble that quant j has in the entry of a codebook.
BP_READER uint32_t spread_signs(uint32_t signs) {
    const auto byte = static_cast<uint8_t>(signs);
    return four_fields<1, 1>(&byte, 0) | four_fields<1, 1>(&byte, 4) << 4;
}

// Returns one digit in base 3 of each byte of a word, as a fraction of 256. The first is digit 0.
BP_READER uint32_t four_trits(uint32_t word, int digit) {
    constexpr uint32_t kEven = 0x00ff00ff;
    const uint32_t power = digit == 4 ? 81 : 0x1b090301 >> 8 * digit & 0xff;
    const uint32_t even = ((word & kEven) * power & kEven) * 3;
    const uint32_t odd = ((word >> 8 & kEven) * power & kEven) * 3;
    return (even >> 8 & kEven) | (odd & ~kEven);
}

// Returns quants i to i + 3 of a block, each in a byte, where i is a multiple of 4. The family
// kCodebook has its reader in codebooks.hpp.
template <bp_type Type>
BP_READER uint32_t four_quants(const Block<Type> &block, int i) {
    if constexpr (Type == BP_TYPE_Q4_0 || Type == BP_TYPE_Q4_1 || Type == BP_TYPE_IQ4_NL ||
                  Type == BP_TYPE_IQ4_XS || Type == BP_TYPE_MXFP4 || Type == BP_TYPE_INT4_32 ||
                  Type == BP_TYPE_INT4_128) {
        return four_fields<4, 16>(block.nibbles, i);
    } else if constexpr (Type == BP_TYPE_Q5_0 || Type == BP_TYPE_Q5_1) {
        return four_fields<4, 16>(block.nibbles, i) | four_fields<1, 1>(block.fifth_bits, i) << 4;
    } else if constexpr (Type == BP_TYPE_Q8_0 || Type == BP_TYPE_FP8_32 ||
                         Type == BP_TYPE_FP8_128) {
        return four_fields<8, 32>(block.quants, i);
    } else if constexpr (Type == BP_TYPE_NVFP4 || Type == BP_TYPE_NVFP4_64 ||
                         Type == BP_TYPE_NVFP4_256) {
        return four_fields<4, 8>(block.nibbles, i);
    } else if constexpr (Type == BP_TYPE_Q1_0) {
        return four_fields<1, 1>(block.bits, i);
    } else if constexpr (Type == BP_TYPE_Q2_0) {
        return four_fields<2, 1>(block.pairs, i);
    } else if constexpr (Type == BP_TYPE_TQ1_0) {
        const int first = i < 160 ? 0 : i < 240 ? 160 : 240;
        const int run = i < 160 ? 32 : i < 240 ? 16 : 4;
        return four_trits(four_fields<8, 4>(block.trits, first / 5 + (i - first) % run),
                          (i - first) / run);
    } else if constexpr (Type == BP_TYPE_Q2_K || Type == BP_TYPE_TQ2_0) {
        return four_fields<2, 32>(block.pairs, i);
    } else if constexpr (Type == BP_TYPE_Q3_K) {
        return four_fields<2, 32>(block.pairs, i) | four_fields<1, 32>(block.third_bits, i) << 2;
    } else if constexpr (Type == BP_TYPE_Q4_K) {
        return four_fields<4, 32>(block.nibbles, i);
    } else if constexpr (Type == BP_TYPE_Q5_K) {
        return four_fields<4, 32>(block.nibbles, i) | four_fields<1, 32>(block.fifth_bits, i) << 4;
    } else {
        static_assert(Type == BP_TYPE_Q6_K,
                      "four_quants must be told where this type's quants are");
        return four_fields<4, 64>(block.nibbles, i) | four_fields<2, 32>(block.top_bits, i) << 4;
    }
}

// Returns the factor of one group, in a type whose scaling is kSuper.
template <bp_type Type>
BP_READER int factor_of(const Block<Type> &block, int group) {
    if constexpr (Type == BP_TYPE_Q3_K) {
        return bp_q3_k_factor(&block, group);
    } else if constexpr (Type == BP_TYPE_IQ4_XS) {
        return bp_iq4_xs_factor(&block, group);
    } else {
        static_assert(Type == BP_TYPE_Q6_K, "factor_of must be told where this type's factors are");
        return block.factors[group];
    }
}

} // namespace backplane::formats

#undef BP_READER
