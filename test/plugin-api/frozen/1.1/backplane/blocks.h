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
        {BP_TYPE_F32, {"f32", 1, 4}},
        {BP_TYPE_F16, {"f16", 1, 2}},
        {BP_TYPE_BF16, {"bf16", 1, 2}},
        {BP_TYPE_Q4_0, {"q4_0", 32, sizeof(bp_block_q4_0)}},
        {BP_TYPE_Q4_1, {"q4_1", 32, sizeof(bp_block_q4_1)}},
        {BP_TYPE_Q5_0, {"q5_0", 32, sizeof(bp_block_q5_0)}},
        {BP_TYPE_Q5_1, {"q5_1", 32, sizeof(bp_block_q5_1)}},
        {BP_TYPE_Q8_0, {"q8_0", 32, sizeof(bp_block_q8_0)}},
        {BP_TYPE_IQ4_NL, {"iq4_nl", 32, sizeof(bp_block_iq4_nl)}},
        {BP_TYPE_MXFP4, {"mxfp4", 32, sizeof(bp_block_mxfp4)}},
        {BP_TYPE_Q2_K, {"q2_K", 256, sizeof(bp_block_q2_k)}},
        {BP_TYPE_Q3_K, {"q3_K", 256, sizeof(bp_block_q3_k)}},
        {BP_TYPE_Q4_K, {"q4_K", 256, sizeof(bp_block_q4_k)}},
        {BP_TYPE_Q5_K, {"q5_K", 256, sizeof(bp_block_q5_k)}},
        {BP_TYPE_Q6_K, {"q6_K", 256, sizeof(bp_block_q6_k)}},
        {BP_TYPE_IQ4_XS, {"iq4_xs", 256, sizeof(bp_block_iq4_xs)}},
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
