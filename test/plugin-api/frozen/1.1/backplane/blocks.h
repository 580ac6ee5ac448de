/* Element types, and the block layouts in which weights reach a plugin.
 *
 * Ids below BP_FIRST_OWN_TYPE, and their layouts, are those of GGUF files. Blocks run along a row.
 * Everything is little-endian.
 */
#ifndef BACKPLANE_BLOCKS_H
#define BACKPLANE_BLOCKS_H

#include <stddef.h>
#include <stdint.h>

/* For the helpers that CUDA kernels can call too. */
#ifdef __CUDACC__
#define BP_ANYWHERE __host__ __device__
#else
#define BP_ANYWHERE
#endif

typedef uint32_t bp_type;
enum {
    BP_TYPE_F32 = 0,
    BP_TYPE_F16 = 1,
    BP_TYPE_Q4_0 = 2,
    BP_TYPE_Q4_1 = 3,
    BP_TYPE_Q5_0 = 6,
    BP_TYPE_Q5_1 = 7,
    BP_TYPE_Q8_0 = 8,
    BP_TYPE_Q2_K = 10,
    BP_TYPE_Q3_K = 11,
    BP_TYPE_Q4_K = 12,
    BP_TYPE_Q5_K = 13,
    BP_TYPE_Q6_K = 14,
    BP_TYPE_IQ2_XXS = 16,
    BP_TYPE_IQ2_XS = 17,
    BP_TYPE_IQ3_XXS = 18,
    BP_TYPE_IQ1_S = 19,
    BP_TYPE_IQ4_NL = 20,
    BP_TYPE_IQ3_S = 21,
    BP_TYPE_IQ2_S = 22,
    BP_TYPE_IQ4_XS = 23,
    BP_TYPE_IQ1_M = 29,
    BP_TYPE_BF16 = 30,
    BP_TYPE_TQ1_0 = 34,
    BP_TYPE_TQ2_0 = 35,
    BP_TYPE_MXFP4 = 39,
    BP_TYPE_NVFP4 = 40,
    BP_TYPE_Q1_0 = 41,
    BP_TYPE_Q2_0 = 42,
    BP_TYPE_F8_E4M3 = 43,

    /* Checkpoints keep some scales in tensors of their own, which the loader moves into the blocks
     * of these types. Each kind has a long block, and a short one for rows that need it. */
    BP_FIRST_OWN_TYPE = 1000,
    BP_TYPE_FP8_128 = 1000,
    BP_TYPE_FP8_32 = 1001,
    BP_TYPE_NVFP4_256 = 1002,
    BP_TYPE_NVFP4_64 = 1003,
    BP_TYPE_INT4_128 = 1004,
    BP_TYPE_INT4_32 = 1005,
};

/* The bits of an IEEE half-precision number. */
typedef uint16_t bp_f16;

/* An 8-bit float: a sign, 4 bits of exponent with a bias of 7, and 3 of mantissa. It has subnormal
 * numbers and no infinity. The largest is 448, and the one above it is NaN. */
typedef uint8_t bp_e4m3;

/* Blocks of 32 weights. nibbles[j] holds quant j in its low half and quant j + 16 in its high
 * half. Bit i of fifth_bits is worth 16 in quant i. */

typedef struct bp_block_q4_0 { /* weight = scale * (quant - 8) */
    bp_f16 scale;
    uint8_t nibbles[16];
} bp_block_q4_0;

typedef struct bp_block_q4_1 { /* weight = scale * quant + offset */
    bp_f16 scale;
    bp_f16 offset;
    uint8_t nibbles[16];
} bp_block_q4_1;

typedef struct bp_block_q5_0 { /* weight = scale * (quant - 16) */
    bp_f16 scale;
    uint8_t fifth_bits[4];
    uint8_t nibbles[16];
} bp_block_q5_0;

typedef struct bp_block_q5_1 { /* weight = scale * quant + offset */
    bp_f16 scale;
    bp_f16 offset;
    uint8_t fifth_bits[4];
    uint8_t nibbles[16];
} bp_block_q5_1;

typedef struct bp_block_q8_0 { /* weight = scale * quant */
    bp_f16 scale;
    int8_t quants[32];
} bp_block_q8_0;

/* What the quants of IQ4_NL and IQ4_XS stand for, and those of MXFP4: twice the 4-bit floats. */
#define BP_IQ4_LEVELS {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}
#define BP_MXFP4_LEVELS {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}
#define BP_NO_LEVELS {0}

typedef struct bp_block_iq4_nl { /* weight = scale * level of quant */
    bp_f16 scale;
    uint8_t nibbles[16];
} bp_block_iq4_nl;

typedef struct bp_block_mxfp4 { /* weight = 2^(exponent - 128) * level of quant */
    uint8_t exponent;
    uint8_t nibbles[16];
} bp_block_mxfp4;

/* Blocks of 256 weights. Q2_K and Q3_K have 16 groups of 16. In each half of the block, quant i has
 * its low 2 bits in pair i / 32 of byte i % 32 of `pairs`. */

typedef struct bp_block_q2_k { /* weight = scale * factor * quant - minimum_scale * minimum */
    uint8_t groups[16];        /* the factor in the low half, the minimum in the high half */
    uint8_t pairs[2][32];
    bp_f16 scale;
    bp_f16 minimum_scale;
} bp_block_q2_k;

typedef struct bp_block_q3_k { /* weight = scale * factor * (quant - 4); see bp_q3_k_factor */
    uint8_t third_bits[32];    /* bit i / 32 of byte i % 32 is worth 4 in quant i */
    uint8_t pairs[2][32];
    uint8_t factors[12];
    bp_f16 scale;
} bp_block_q3_k;

/* Q4_K and Q5_K have 8 groups of 32, each with a factor and a minimum of 6 bits (see bp_k_group):
 * weight = scale * factor * quant - minimum_scale * minimum. Bytes 32j to 32j + 31 of `nibbles`
 * hold group 2j in their low halves and group 2j + 1 in their high halves. */

typedef struct bp_block_q4_k {
    bp_f16 scale;
    bp_f16 minimum_scale;
    uint8_t groups[12];
    uint8_t nibbles[128];
} bp_block_q4_k;

typedef struct bp_block_q5_k {
    bp_f16 scale;
    bp_f16 minimum_scale;
    uint8_t groups[12];
    uint8_t fifth_bits[32]; /* bit g of byte i belongs to quant i of group g */
    uint8_t nibbles[128];
} bp_block_q5_k;

/* weight i = scale * factors[i / 16] * (quant - 32). In each half of the block, quant i has its
 * low 4 bits in nibble i / 64 of byte i % 64, and its top 2 in pair i / 32 of byte i % 32. */
typedef struct bp_block_q6_k {
    uint8_t nibbles[2][64];
    uint8_t top_bits[2][32];
    int8_t factors[16];
    bp_f16 scale;
} bp_block_q6_k;

/* 8 groups, each with the nibbles of an IQ4_NL block and a factor of 6 bits (see bp_iq4_xs_factor):
 * weight = scale * factor * level of quant. */
typedef struct bp_block_iq4_xs {
    bp_f16 scale;
    uint16_t factor_tops;
    uint8_t factor_nibbles[4];
    uint8_t nibbles[8][16];
} bp_block_iq4_xs;

/* Ternary and binary weights. In the first three types, weight = scale * (quant - 1). */

/* A byte is a fraction of 256 whose first five digits in base 3 are quants. Bytes 0 to 31 have the
 * first 160 of them, 32 to 47 the next 80, and 48 to 51 the last 16. In each of those runs, quants
 * fill the first digit of every byte, then the second, and so on. */
typedef struct bp_block_tq1_0 {
    uint8_t trits[52];
    bp_f16 scale;
} bp_block_tq1_0;

typedef struct bp_block_tq2_0 { /* its pairs lie as in Q2_K */
    uint8_t pairs[2][32];
    bp_f16 scale;
} bp_block_tq2_0;

typedef struct bp_block_q2_0 { /* quant i is pair i % 4 of byte i / 4 */
    bp_f16 scale;
    uint8_t pairs[16];
} bp_block_q2_0;

#define BP_SIGN_LEVELS {-1, 1}

typedef struct bp_block_q1_0 { /* weight i = scale * level of bit i % 8 of byte i / 8 */
    bp_f16 scale;
    uint8_t bits[16];
} bp_block_q1_0;

/* Blocks of 256 weights whose quants come from a codebook. A quant has 4 bits. The low 3 are from
 * an entry, which the block names for each 8 or 4 weights. The top one is a sign, or in IQ1 the
 * side to which 8 weights are shifted. weight = scale * (2 * factor + 1) * level of quant /
 * divisor. In codebooks.h are the entries, and bp_read_octet, which defines where each field is. */

#define BP_IQ1_LEVELS {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0}
#define BP_IQ2_LEVELS {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43, 0, 0, 0, 0, 0}
#define BP_IQ3_XXS_LEVELS {2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31}
#define BP_IQ3_S_LEVELS {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}

typedef struct bp_block_iq1_s {
    bp_f16 scale;
    uint8_t indices[32];
    uint16_t groups[8];
} bp_block_iq1_s;

typedef struct bp_block_iq1_m { /* the top nibbles of `factors` are the scale */
    uint8_t indices[32];
    uint8_t index_tops[16];
    uint16_t factors[4];
} bp_block_iq1_m;

typedef struct bp_block_iq2_xxs {
    bp_f16 scale;
    struct {
        uint8_t indices[4];
        uint16_t signs_and_factor[2];
    } groups[8];
} bp_block_iq2_xxs;

typedef struct bp_block_iq2_xs {
    bp_f16 scale;
    uint16_t octets[32];
    uint8_t factors[8];
} bp_block_iq2_xs;

typedef struct bp_block_iq2_s {
    bp_f16 scale;
    uint8_t indices[32];
    uint8_t signs[32];
    uint8_t index_tops[8];
    uint8_t factors[8];
} bp_block_iq2_s;

typedef struct bp_block_iq3_xxs {
    bp_f16 scale;
    uint8_t indices[64];
    uint16_t signs_and_factors[8][2];
} bp_block_iq3_xxs;

typedef struct bp_block_iq3_s {
    bp_f16 scale;
    uint8_t indices[64];
    uint8_t index_tops[8];
    uint8_t signs[32];
    uint8_t factors[4];
} bp_block_iq3_s;

/* Groups of 16 with the levels of MXFP4: weight = scale * factor / 2 * level of quant. A factor's
 * sign does not count, and the NaN without one stands for 0. nibbles[g][j] holds quant j of group g
 * in its low half and quant j + 8 in its high half. */

typedef struct bp_block_nvfp4 { /* the scale is 1 */
    bp_e4m3 factors[4];
    uint8_t nibbles[4][8];
} bp_block_nvfp4;

typedef struct bp_block_nvfp4_64 {
    float scale;
    bp_e4m3 factors[4];
    uint8_t nibbles[4][8];
} bp_block_nvfp4_64;

typedef struct bp_block_nvfp4_256 {
    float scale;
    bp_e4m3 factors[16];
    uint8_t nibbles[16][8];
} bp_block_nvfp4_256;

/* weight = scale * quant, and no quant is NaN. */

typedef struct bp_block_fp8_32 {
    float scale;
    bp_e4m3 quants[32];
} bp_block_fp8_32;

typedef struct bp_block_fp8_128 {
    float scale;
    bp_e4m3 quants[128];
} bp_block_fp8_128;

/* weight = scale * (quant - zero_point), where the zero point is a whole number from 0 to 16. Each
 * 32 quants have the nibbles of a Q4_0 block. */

typedef struct bp_block_int4_32 {
    bp_f16 scale;
    bp_f16 zero_point;
    uint8_t nibbles[16];
} bp_block_int4_32;

typedef struct bp_block_int4_128 {
    bp_f16 scale;
    bp_f16 zero_point;
    uint8_t nibbles[4][16];
} bp_block_int4_128;

/* The table of weight formats. The host, the kernels and the shaders all take their facts from it.
 * A row is X(TYPE, name, block, length, bytes, family, bits, zero, scaling, group, levels):
 *
 *   length, bytes  are the weights and the bytes of a block.
 *   family         is what `bits` bits of a weight stand for, before they are scaled:
 *     Float          a floating-point number; 8 bits are a bp_e4m3
 *     Linear         the integer quant - zero; 8 bits hold that difference, with a sign
 *     Ternary        the same for quants from 0 to 2, of which a byte holds five
 *     Levels         an entry of BP_<levels>_LEVELS
 *     Codebook       the same, for quants that BP_CODEBOOK_FORMATS says how to look up
 *   scaling        is how that number x becomes the weight, and names the members of the block:
 *     None           x
 *     Half           scale * x
 *     Affine         scale * x + offset
 *     Power          2^(exponent - 128) * x
 *     Super          scale * factor * x, with a signed factor of up to 8 bits for each group
 *     SuperAffine    scale * factor * x - minimum_scale * minimum; bp_k_group reads `groups`
 *     SuperNibbles   the same, but each byte of `groups` is a factor and, above it, a minimum
 *     SuperOdd       scale * (2 * factor + 1) * x / divisor
 *     ZeroPoint      scale * (x - zero_point)
 *     Single         scale * x, where the scale is f32
 *     Tiny           factor / 2 * x, with a bp_e4m3 in `factors` for each group
 *     SingleTiny     the product of those two
 *   group          is the number of consecutive weights that are scaled alike.
 */
/* clang-format off */
#define BP_FORMATS(X)                                                                              \
    X(F32,    f32,    float,             1,   4, Float,  32,   0, None,          1, NO)            \
    X(F16,    f16,    bp_f16,            1,   2, Float,  16,   0, None,          1, NO)            \
    X(BF16,   bf16,   uint16_t,          1,   2, Float,  16,   0, None,          1, NO)            \
    X(Q4_0,   q4_0,   bp_block_q4_0,    32,  18, Linear,  4,   8, Half,         32, NO)            \
    X(Q4_1,   q4_1,   bp_block_q4_1,    32,  20, Linear,  4,   0, Affine,       32, NO)            \
    X(Q5_0,   q5_0,   bp_block_q5_0,    32,  22, Linear,  5,  16, Half,         32, NO)            \
    X(Q5_1,   q5_1,   bp_block_q5_1,    32,  24, Linear,  5,   0, Affine,       32, NO)            \
    X(Q8_0,   q8_0,   bp_block_q8_0,    32,  34, Linear,  8, 128, Half,         32, NO)            \
    X(IQ4_NL, iq4_nl, bp_block_iq4_nl,  32,  18, Levels,  4,   0, Half,         32, IQ4)           \
    X(MXFP4,  mxfp4,  bp_block_mxfp4,   32,  17, Levels,  4,   0, Power,        32, MXFP4)         \
    X(Q2_K,   q2_K,   bp_block_q2_k,   256,  84, Linear,  2,   0, SuperNibbles, 16, NO)            \
    X(Q3_K,   q3_K,   bp_block_q3_k,   256, 110, Linear,  3,   4, Super,        16, NO)            \
    X(Q4_K,   q4_K,   bp_block_q4_k,   256, 144, Linear,  4,   0, SuperAffine,  32, NO)            \
    X(Q5_K,   q5_K,   bp_block_q5_k,   256, 176, Linear,  5,   0, SuperAffine,  32, NO)            \
    X(Q6_K,   q6_K,   bp_block_q6_k,   256, 210, Linear,  6,  32, Super,        16, NO)            \
    X(IQ4_XS, iq4_xs, bp_block_iq4_xs, 256, 136, Levels,  4,   0, Super,        32, IQ4)           \
    X(IQ1_S,   iq1_s,   bp_block_iq1_s,   256,  50, Codebook, 4, 0, SuperOdd, 32, IQ1)             \
    X(IQ1_M,   iq1_m,   bp_block_iq1_m,   256,  56, Codebook, 4, 0, SuperOdd, 16, IQ1)             \
    X(IQ2_XXS, iq2_xxs, bp_block_iq2_xxs, 256,  66, Codebook, 4, 0, SuperOdd, 32, IQ2)             \
    X(IQ2_XS,  iq2_xs,  bp_block_iq2_xs,  256,  74, Codebook, 4, 0, SuperOdd, 16, IQ2)             \
    X(IQ2_S,   iq2_s,   bp_block_iq2_s,   256,  82, Codebook, 4, 0, SuperOdd, 16, IQ2)             \
    X(IQ3_XXS, iq3_xxs, bp_block_iq3_xxs, 256,  98, Codebook, 4, 0, SuperOdd, 32, IQ3_XXS)         \
    X(IQ3_S,   iq3_s,   bp_block_iq3_s,   256, 110, Codebook, 4, 0, SuperOdd, 32, IQ3_S)           \
    X(TQ1_0,     tq1_0,     bp_block_tq1_0,     256,  54, Ternary, 2, 1, Half,       256, NO)      \
    X(TQ2_0,     tq2_0,     bp_block_tq2_0,     256,  66, Linear,  2, 1, Half,       256, NO)      \
    X(Q1_0,      q1_0,      bp_block_q1_0,      128,  18, Levels,  1, 0, Half,       128, SIGN)    \
    X(Q2_0,      q2_0,      bp_block_q2_0,       64,  18, Linear,  2, 1, Half,        64, NO)      \
    X(NVFP4,     nvfp4,     bp_block_nvfp4,      64,  36, Levels,  4, 0, Tiny,        16, MXFP4)   \
    X(NVFP4_64,  nvfp4_64,  bp_block_nvfp4_64,   64,  40, Levels,  4, 0, SingleTiny,  16, MXFP4)   \
    X(NVFP4_256, nvfp4_256, bp_block_nvfp4_256, 256, 148, Levels,  4, 0, SingleTiny,  16, MXFP4)   \
    X(F8_E4M3,   f8_e4m3,   bp_e4m3,              1,   1, Float,   8, 0, None,         1, NO)      \
    X(FP8_32,    fp8_32,    bp_block_fp8_32,     32,  36, Float,   8, 0, Single,      32, NO)      \
    X(FP8_128,   fp8_128,   bp_block_fp8_128,   128, 132, Float,   8, 0, Single,     128, NO)      \
    X(INT4_32,   int4_32,   bp_block_int4_32,    32,  20, Linear,  4, 0, ZeroPoint,   32, NO)      \
    X(INT4_128,  int4_128,  bp_block_int4_128,  128,  68, Linear,  4, 0, ZeroPoint,  128, NO)

/* More facts of the family Codebook.
 * A row is ROW(TYPE, codebook, entry_length, index_bits, sign_bits, factor_bits, divisor):
 *
 *   codebook       names BP_<codebook>_CODEBOOK, which has 2^index_bits entries.
 *   entry_length   is the number of quants in an entry.
 *   sign_bits      is what a block stores of the top bits of 32 quants:
 *     32             all of them
 *     28             seven of each 8; the last makes the number of set bits even
 *     4, 1           one that each 8 share, or that all 32 do
 */
#define BP_CODEBOOK_FORMATS(ROW)                                                                   \
    ROW(IQ1_S,   IQ1,     8, 11,  1, 3, 8)                                                         \
    ROW(IQ1_M,   IQ1,     8, 11,  4, 3, 8)                                                         \
    ROW(IQ2_XXS, IQ2_XXS, 8,  8, 28, 4, 8)                                                         \
    ROW(IQ2_XS,  IQ2_XS,  8,  9, 28, 4, 8)                                                         \
    ROW(IQ2_S,   IQ2_S,   8, 10, 32, 4, 8)                                                         \
    ROW(IQ3_XXS, IQ3_XXS, 4,  8, 28, 4, 2)                                                         \
    ROW(IQ3_S,   IQ3_S,   4,  9, 32, 4, 1)
/* clang-format on */

typedef struct bp_type_traits {
    const char *name;      /* "q4_0"; NULL for a type that this header does not know */
    uint32_t block_length; /* weights in a block */
    uint32_t block_bytes;
} bp_type_traits;

static inline bp_type_traits bp_traits(bp_type type) {
    static const struct {
        bp_type type;
        bp_type_traits traits;
    } known[] = {
#define BP_ROW(TYPE, name, block, length, bytes, ...) {BP_TYPE_##TYPE, {#name, length, bytes}},
        BP_FORMATS(BP_ROW)
#undef BP_ROW
    };
    const bp_type_traits unknown = {NULL, 1, 0};
    for (size_t i = 0; i < sizeof known / sizeof known[0]; ++i) {
        if (known[i].type == type) {
            return known[i].traits;
        }
    }
    return unknown;
}

static inline uint64_t bp_row_bytes(bp_type type, uint64_t columns) {
    const bp_type_traits traits = bp_traits(type);
    return columns / traits.block_length * traits.block_bytes;
}

/* Unpacks the factor and the minimum of one group of a Q4_K or Q5_K block. */
BP_ANYWHERE static inline void bp_k_group(const uint8_t groups[12], int group, uint8_t *factor,
                                          uint8_t *minimum) {
    if (group < 4) {
        *factor = groups[group] & 63;
        *minimum = groups[group + 4] & 63;
    } else {
        *factor = (uint8_t)((groups[group + 4] & 15) | (groups[group - 4] >> 6 << 4));
        *minimum = (uint8_t)((groups[group + 4] >> 4) | (groups[group] >> 6 << 4));
    }
}

/* The factor of one group, from -32 to 31. */
BP_ANYWHERE static inline int bp_q3_k_factor(const bp_block_q3_k *block, int group) {
    const int low = block->factors[group % 8] >> (group / 8 * 4) & 15;
    return (low | (block->factors[8 + group % 4] >> (group / 4 * 2) & 3) << 4) - 32;
}

BP_ANYWHERE static inline int bp_iq4_xs_factor(const bp_block_iq4_xs *block, int group) {
    const int low = block->factor_nibbles[group / 2] >> (group % 2 * 4) & 15;
    return (low | (block->factor_tops >> (group * 2) & 3) << 4) - 32;
}

#endif
