/* Element types, and the block layouts in which weights reach a plugin.
 *
 * Ids and layouts are those of GGUF files. Blocks run along a row. Everything is little-endian.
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
    BP_TYPE_IQ4_NL = 20,
    BP_TYPE_IQ4_XS = 23,
    BP_TYPE_BF16 = 30,
    BP_TYPE_MXFP4 = 39,
};

/* The bits of an IEEE half-precision number. */
typedef uint16_t bp_f16;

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

/* The table of weight formats. The host, the kernels and the shaders all take their facts from it.
 * A row is X(TYPE, name, block, length, bytes, family, bits, zero, scaling, group, levels):
 *
 *   length, bytes  are the weights and the bytes of a block.
 *   family         is what `bits` bits of a weight stand for, before they are scaled:
 *     Float          the weight itself
 *     Linear         the integer quant - zero; 8 bits hold that difference, with a sign
 *     Levels         an entry of BP_<levels>_LEVELS
 *   scaling        is how that number x becomes the weight, and names the members of the block:
 *     None           x
 *     Half           scale * x
 *     Affine         scale * x + offset
 *     Power          2^(exponent - 128) * x
 *     Super          scale * factor * x, with a signed factor of up to 8 bits for each group
 *     SuperAffine    scale * factor * x - minimum_scale * minimum; bp_k_group reads `groups`
 *     SuperNibbles   the same, but each byte of `groups` is a factor and, above it, a minimum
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
    X(IQ4_XS, iq4_xs, bp_block_iq4_xs, 256, 136, Levels,  4,   0, Super,        32, IQ4)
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
