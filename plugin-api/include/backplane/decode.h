/* Plain conversions between weight types and f32: the definition of each layout in blocks.h, as
 * code. They are written to be read, and are not tuned. */
#ifndef BACKPLANE_DECODE_H
#define BACKPLANE_DECODE_H

#include <stdbool.h>
#include <string.h>

#include "backplane/blocks.h"
#include "backplane/codebooks.h"

static inline float bp_f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bp_f32_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float bp_bf16_to_f32(uint16_t bits) {
    return bp_f32_from_bits((uint32_t)bits << 16);
}

static inline float bp_f16_to_f32(bp_f16 half) {
    const uint32_t sign = (uint32_t)(half & 0x8000) << 16;
    const uint32_t magnitude = half & 0x7fff;
    if (magnitude >= 0x7c00) { /* infinity or NaN */
        return bp_f32_from_bits(sign | 0x7f800000 | magnitude << 13);
    }
    if (magnitude < 0x0400) { /* subnormal: a count of steps of 2^-24 */
        return bp_f32_from_bits(sign | bp_f32_to_bits((float)magnitude / 16777216.0f));
    }
    return bp_f32_from_bits(sign | ((magnitude << 13) + ((127 - 15) << 23)));
}

/* Rounds to the nearest, ties to even. */
static inline bp_f16 bp_f32_to_f16(float value) {
    const uint32_t sign = bp_f32_to_bits(value) >> 16 & 0x8000;
    const uint32_t magnitude = bp_f32_to_bits(value) & 0x7fffffff;
    if (magnitude >= 0x47800000) { /* 2^16 or more, or NaN */
        return (bp_f16)(sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00));
    }
    if (magnitude < 0x38800000) { /* below 2^-14; next to 0.5, f32 has the same steps of 2^-24 */
        return (bp_f16)(sign | (bp_f32_to_bits(bp_f32_from_bits(magnitude) + 0.5f) - 0x3f000000));
    }
    const uint32_t rounded = magnitude + 0x0fff + (magnitude >> 13 & 1);
    return (bp_f16)(sign | (rounded - ((127 - 15) << 23)) >> 13);
}

/* The bits of a bp_e4m3, in the places that they have in an f16, make a number 256 times smaller.
 */
static inline float bp_e4m3_to_f32(bp_e4m3 byte) {
    const int magnitude = byte & 0x7f;
    return 256 * bp_f16_to_f32(
                     (bp_f16)((byte & 0x80) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7)));
}

/* Rounds a number to the nearest, ties to even, and to 448 at most. */
static inline bp_e4m3 bp_f32_to_e4m3(float value) {
    const uint32_t sign = bp_f32_to_bits(value) >> 24 & 0x80;
    const uint32_t magnitude = bp_f32_to_bits(value) & 0x7fffffff;
    if (magnitude >= 0x43e00000) { /* 448 or more */
        return (bp_e4m3)(sign | 0x7e);
    }
    if (magnitude < 0x3c800000) { /* below 2^-6; next to 2^14, f32 has the same steps of 2^-9 */
        return (bp_e4m3)(sign |
                         (bp_f32_to_bits(bp_f32_from_bits(magnitude) + 16384.0f) - 0x46800000));
    }
    const uint32_t rounded = magnitude + 0x7ffff + (magnitude >> 20 & 1);
    return (bp_e4m3)(sign | (rounded - ((127 - 7) << 23)) >> 20);
}

/* Quant i of a block of 32. `fifth_bits` is NULL for the 4-bit types. */
BP_ANYWHERE static inline int bp_small_quant(const uint8_t *nibbles, const uint8_t *fifth_bits,
                                             int i) {
    const int low = nibbles[i % 16] >> (i / 16 * 4) & 15;
    return fifth_bits ? low | (fifth_bits[i / 8] >> (i % 8) & 1) << 4 : low;
}

/* Quant i of a Q2_K or Q3_K block. `third_bits` is NULL for Q2_K. */
BP_ANYWHERE static inline int bp_pair_quant(const uint8_t pairs[2][32], const uint8_t *third_bits,
                                            int i) {
    const int low = pairs[i / 128][i % 32] >> (i % 128 / 32 * 2) & 3;
    return third_bits ? low | (third_bits[i % 32] >> (i / 32) & 1) << 2 : low;
}

/* Quant i of a Q4_K or Q5_K block. `fifth_bits` is NULL for Q4_K. */
BP_ANYWHERE static inline int bp_k_quant(const uint8_t *nibbles, const uint8_t *fifth_bits, int i) {
    const int low = nibbles[i / 64 * 32 + i % 32] >> (i / 32 % 2 * 4) & 15;
    return fifth_bits ? low | (fifth_bits[i % 32] >> (i / 32) & 1) << 4 : low;
}

/* Quant i of a Q6_K block, from 0 to 63. */
BP_ANYWHERE static inline int bp_q6_k_quant(const bp_block_q6_k *block, int i) {
    const int low = block->nibbles[i / 128][i % 64] >> (i % 128 / 64 * 4) & 15;
    return low | (block->top_bits[i / 128][i % 32] >> (i % 128 / 32 * 2) & 3) << 4;
}

static inline void bp_decode_small(float scale, float offset, const uint8_t *nibbles,
                                   const uint8_t *fifth_bits, float *out) {
    for (int i = 0; i < 32; ++i) {
        out[i] = scale * (float)bp_small_quant(nibbles, fifth_bits, i) + offset;
    }
}

static inline void bp_decode_levels(float scale, const int8_t levels[16], const uint8_t *nibbles,
                                    float *out) {
    for (int i = 0; i < 32; ++i) {
        out[i] = scale * (float)levels[bp_small_quant(nibbles, NULL, i)];
    }
}

/* 2^(exponent - 128). The lowest two are subnormal. */
static inline float bp_mxfp4_scale(uint8_t exponent) {
    return bp_f32_from_bits(exponent < 2 ? 0x00200000U << exponent : (exponent - 1U) << 23);
}

static inline void bp_decode_q2_k(const bp_block_q2_k *block, float *out) {
    for (int group = 0; group < 16; ++group) {
        const float step = bp_f16_to_f32(block->scale) * (float)(block->groups[group] & 15);
        const float lowest =
            bp_f16_to_f32(block->minimum_scale) * (float)(block->groups[group] >> 4);
        for (int i = 16 * group; i < 16 * (group + 1); ++i) {
            out[i] = step * (float)bp_pair_quant(block->pairs, NULL, i) - lowest;
        }
    }
}

static inline void bp_decode_q3_k(const bp_block_q3_k *block, float *out) {
    for (int group = 0; group < 16; ++group) {
        const float step = bp_f16_to_f32(block->scale) * (float)bp_q3_k_factor(block, group);
        for (int i = 16 * group; i < 16 * (group + 1); ++i) {
            out[i] = step * (float)(bp_pair_quant(block->pairs, block->third_bits, i) - 4);
        }
    }
}

static inline void bp_decode_k(bp_f16 scale, bp_f16 minimum_scale, const uint8_t *groups,
                               const uint8_t *nibbles, const uint8_t *fifth_bits, float *out) {
    for (int group = 0; group < 8; ++group) {
        uint8_t factor;
        uint8_t minimum;
        bp_k_group(groups, group, &factor, &minimum);
        const float step = bp_f16_to_f32(scale) * (float)factor;
        const float lowest = bp_f16_to_f32(minimum_scale) * (float)minimum;
        for (int i = 32 * group; i < 32 * (group + 1); ++i) {
            out[i] = step * (float)bp_k_quant(nibbles, fifth_bits, i) - lowest;
        }
    }
}

/* Quant i of a TQ1_0 block. */
static inline int bp_tq1_0_quant(const bp_block_tq1_0 *block, int i) {
    const int first = i < 160 ? 0 : i < 240 ? 160 : 240;
    const int run = i < 160 ? 32 : i < 240 ? 16 : 4;
    int fraction = block->trits[first / 5 + (i - first) % run];
    for (int digit = 0; digit < (i - first) / run; ++digit) {
        fraction = fraction * 3 % 256;
    }
    return fraction * 3 / 256;
}

static inline void bp_decode_codebook(bp_type type, const void *block, const uint32_t *entries,
                                      int entry_length, const int8_t levels[16], float divisor,
                                      float *out) {
    const float scale = bp_f16_to_f32(bp_codebook_scale(type, block));
    for (int first = 0; first < 256; first += 8) {
        const bp_octet octet = bp_read_octet(type, block, first / 8);
        const float step = scale * (float)(2 * octet.factor + 1) / divisor;
        for (int j = 0; j < 8; ++j) {
            const uint32_t entry = entries[octet.indices[j / entry_length]];
            const uint32_t low = entry >> (j % 4 * 8 + j % entry_length / 4 * 4) & 7;
            out[first + j] = step * (float)levels[low | (octet.signs >> j & 1) << 3];
        }
    }
}

/* Half of a factor of NVFP4, which is what multiplies a level. */
static inline float bp_nvfp4_step(bp_e4m3 factor) {
    return factor == 0xff ? 240 : factor == 0x7f ? 0 : bp_e4m3_to_f32(factor & 0x7f) / 2;
}

static inline void bp_decode_nvfp4(float scale, const bp_e4m3 *factors, const uint8_t (*nibbles)[8],
                                   int count, float *out) {
    static const int8_t levels[16] = BP_MXFP4_LEVELS;
    for (int group = 0; group < count / 16; ++group) {
        const float step = scale * bp_nvfp4_step(factors[group]);
        for (int j = 0; j < 16; ++j) {
            out[16 * group + j] = step * (float)levels[nibbles[group][j % 8] >> (j / 8 * 4) & 15];
        }
    }
}

static inline void bp_decode_fp8(float scale, const bp_e4m3 *quants, int count, float *out) {
    for (int i = 0; i < count; ++i) {
        out[i] = scale * bp_e4m3_to_f32(quants[i]);
    }
}

static inline void bp_decode_int4(bp_f16 scale, bp_f16 zero_point, const uint8_t *nibbles,
                                  float *out) {
    bp_decode_small(bp_f16_to_f32(scale), -bp_f16_to_f32(zero_point) * bp_f16_to_f32(scale),
                    nibbles, NULL, out);
}

typedef union bp_any_block {
#define BP_ROW(TYPE, name, block, ...) block name;
    BP_FORMATS(BP_ROW)
#undef BP_ROW
    uint16_t half; /* either f16 or bf16 */
    /* The K types are also spelled as their structs are. */
    bp_block_q2_k q2_k;
    bp_block_q3_k q3_k;
    bp_block_q4_k q4_k;
    bp_block_q5_k q5_k;
    bp_block_q6_k q6_k;
} bp_any_block;

static inline void bp_decode_block(bp_type type, const bp_any_block *b, float *out) {
    static const int8_t iq4_levels[16] = BP_IQ4_LEVELS;
    static const int8_t mxfp4_levels[16] = BP_MXFP4_LEVELS;
    static const int8_t iq1_levels[16] = BP_IQ1_LEVELS;
    static const int8_t iq2_levels[16] = BP_IQ2_LEVELS;
    static const int8_t iq3_xxs_levels[16] = BP_IQ3_XXS_LEVELS;
    static const int8_t iq3_s_levels[16] = BP_IQ3_S_LEVELS;
    switch (type) {
    case BP_TYPE_F32:
        *out = b->f32;
        break;
    case BP_TYPE_F16:
        *out = bp_f16_to_f32(b->half);
        break;
    case BP_TYPE_BF16:
        *out = bp_bf16_to_f32(b->half);
        break;
    case BP_TYPE_Q4_0:
        bp_decode_small(bp_f16_to_f32(b->q4_0.scale), -8 * bp_f16_to_f32(b->q4_0.scale),
                        b->q4_0.nibbles, NULL, out);
        break;
    case BP_TYPE_Q4_1:
        bp_decode_small(bp_f16_to_f32(b->q4_1.scale), bp_f16_to_f32(b->q4_1.offset),
                        b->q4_1.nibbles, NULL, out);
        break;
    case BP_TYPE_Q5_0:
        bp_decode_small(bp_f16_to_f32(b->q5_0.scale), -16 * bp_f16_to_f32(b->q5_0.scale),
                        b->q5_0.nibbles, b->q5_0.fifth_bits, out);
        break;
    case BP_TYPE_Q5_1:
        bp_decode_small(bp_f16_to_f32(b->q5_1.scale), bp_f16_to_f32(b->q5_1.offset),
                        b->q5_1.nibbles, b->q5_1.fifth_bits, out);
        break;
    case BP_TYPE_Q8_0:
        for (int i = 0; i < 32; ++i) {
            out[i] = bp_f16_to_f32(b->q8_0.scale) * (float)b->q8_0.quants[i];
        }
        break;
    case BP_TYPE_IQ4_NL:
        bp_decode_levels(bp_f16_to_f32(b->iq4_nl.scale), iq4_levels, b->iq4_nl.nibbles, out);
        break;
    case BP_TYPE_MXFP4:
        bp_decode_levels(bp_mxfp4_scale(b->mxfp4.exponent), mxfp4_levels, b->mxfp4.nibbles, out);
        break;
    case BP_TYPE_Q2_K:
        bp_decode_q2_k(&b->q2_k, out);
        break;
    case BP_TYPE_Q3_K:
        bp_decode_q3_k(&b->q3_k, out);
        break;
    case BP_TYPE_Q4_K:
        bp_decode_k(b->q4_k.scale, b->q4_k.minimum_scale, b->q4_k.groups, b->q4_k.nibbles, NULL,
                    out);
        break;
    case BP_TYPE_Q5_K:
        bp_decode_k(b->q5_k.scale, b->q5_k.minimum_scale, b->q5_k.groups, b->q5_k.nibbles,
                    b->q5_k.fifth_bits, out);
        break;
    case BP_TYPE_Q6_K:
        for (int group = 0; group < 16; ++group) {
            const float step = bp_f16_to_f32(b->q6_k.scale) * (float)b->q6_k.factors[group];
            for (int i = 16 * group; i < 16 * (group + 1); ++i) {
                out[i] = step * (float)(bp_q6_k_quant(&b->q6_k, i) - 32);
            }
        }
        break;
    case BP_TYPE_IQ4_XS:
        for (int group = 0; group < 8; ++group, out += 32) {
            const float factor = (float)bp_iq4_xs_factor(&b->iq4_xs, group);
            bp_decode_levels(bp_f16_to_f32(b->iq4_xs.scale) * factor, iq4_levels,
                             b->iq4_xs.nibbles[group], out);
        }
        break;
    case BP_TYPE_IQ1_S:
    case BP_TYPE_IQ1_M: {
        static const uint32_t entries[] = BP_IQ1_CODEBOOK;
        bp_decode_codebook(type, b, entries, 8, iq1_levels, 8, out);
        break;
    }
    case BP_TYPE_IQ2_XXS: {
        static const uint32_t entries[] = BP_IQ2_XXS_CODEBOOK;
        bp_decode_codebook(type, b, entries, 8, iq2_levels, 8, out);
        break;
    }
    case BP_TYPE_IQ2_XS: {
        static const uint32_t entries[] = BP_IQ2_XS_CODEBOOK;
        bp_decode_codebook(type, b, entries, 8, iq2_levels, 8, out);
        break;
    }
    case BP_TYPE_IQ2_S: {
        static const uint32_t entries[] = BP_IQ2_S_CODEBOOK;
        bp_decode_codebook(type, b, entries, 8, iq2_levels, 8, out);
        break;
    }
    case BP_TYPE_IQ3_XXS: {
        static const uint32_t entries[] = BP_IQ3_XXS_CODEBOOK;
        bp_decode_codebook(type, b, entries, 4, iq3_xxs_levels, 2, out);
        break;
    }
    case BP_TYPE_IQ3_S: {
        static const uint32_t entries[] = BP_IQ3_S_CODEBOOK;
        bp_decode_codebook(type, b, entries, 4, iq3_s_levels, 1, out);
        break;
    }
    case BP_TYPE_TQ1_0:
        for (int i = 0; i < 256; ++i) {
            out[i] = bp_f16_to_f32(b->tq1_0.scale) * (float)(bp_tq1_0_quant(&b->tq1_0, i) - 1);
        }
        break;
    case BP_TYPE_TQ2_0:
        for (int i = 0; i < 256; ++i) {
            out[i] =
                bp_f16_to_f32(b->tq2_0.scale) * (float)(bp_pair_quant(b->tq2_0.pairs, NULL, i) - 1);
        }
        break;
    case BP_TYPE_Q1_0:
        for (int i = 0; i < 128; ++i) {
            out[i] =
                bp_f16_to_f32(b->q1_0.scale) * (float)(2 * (b->q1_0.bits[i / 8] >> i % 8 & 1) - 1);
        }
        break;
    case BP_TYPE_Q2_0:
        for (int i = 0; i < 64; ++i) {
            out[i] =
                bp_f16_to_f32(b->q2_0.scale) * (float)((b->q2_0.pairs[i / 4] >> i % 4 * 2 & 3) - 1);
        }
        break;
    case BP_TYPE_NVFP4:
        bp_decode_nvfp4(1, b->nvfp4.factors, b->nvfp4.nibbles, 64, out);
        break;
    case BP_TYPE_NVFP4_64:
        bp_decode_nvfp4(b->nvfp4_64.scale, b->nvfp4_64.factors, b->nvfp4_64.nibbles, 64, out);
        break;
    case BP_TYPE_NVFP4_256:
        bp_decode_nvfp4(b->nvfp4_256.scale, b->nvfp4_256.factors, b->nvfp4_256.nibbles, 256, out);
        break;
    case BP_TYPE_F8_E4M3:
        *out = bp_e4m3_to_f32(b->f8_e4m3);
        break;
    case BP_TYPE_FP8_32:
        bp_decode_fp8(b->fp8_32.scale, b->fp8_32.quants, 32, out);
        break;
    case BP_TYPE_FP8_128:
        bp_decode_fp8(b->fp8_128.scale, b->fp8_128.quants, 128, out);
        break;
    case BP_TYPE_INT4_32:
        bp_decode_int4(b->int4_32.scale, b->int4_32.zero_point, b->int4_32.nibbles, out);
        break;
    case BP_TYPE_INT4_128:
        for (int group = 0; group < 4; ++group, out += 32) {
            bp_decode_int4(b->int4_128.scale, b->int4_128.zero_point, b->int4_128.nibbles[group],
                           out);
        }
        break;
    }
}

/* Decodes `count` weights, a whole number of blocks, from any alignment. Returns false for a type
 * that this header does not know. */
static inline bool bp_decode(bp_type type, const void *blocks, size_t count, float *out) {
    const bp_type_traits traits = bp_traits(type);
    if (!traits.name) {
        return false;
    }
    for (size_t i = 0; i < count / traits.block_length; ++i) {
        bp_any_block block;
        memcpy(&block, (const char *)blocks + i * traits.block_bytes, traits.block_bytes);
        bp_decode_block(type, &block, out + i * traits.block_length);
    }
    return true;
}

#endif
