// Activations as the f16 operand of a matmul.
//
// A matmul may sum its columns in any order. We pick the one in which each lane of a quad takes 32
// consecutive columns of a slab, as 16 pairs, because those share one scale in the weights. Eight
// tokens of a slab are then 512 words, ordered for the kernel that will read them:
//
//     small   [pair / 4][lane][pair % 4]   a lane loads four pairs from global memory at once
//     large   [pair][lane]                 a pair is one 8x8 matrix in shared memory
//
// where lane = 4 * token + column / 32. Above that it is [block of tokens][slab][eight tokens].
// An operand of FP8 is the large form with four columns in a word, and so half as many words.
//
// Activations can lie far outside the range of f16, so each row is divided by a power of two, and
// the matmul multiplies its sums by that. A kernel that sees a whole row brings the row's
// Euclidean norm under kScaledBound. A matmul sees only some columns of its results, but has a
// bound on all of them in the norms of its input and of its weights. Attention averages a cache of
// f16, and needs no scale.
#pragma once

#include "common.cuh"

namespace backplane::cuda {

constexpr uint32_t kLanePairs = 16;
constexpr uint32_t kOctetWords = kLanePairs * kWarpSize;
constexpr uint32_t kSlabWords = kBlockTokens / 8 * kOctetWords;

// The word that holds this column and its neighbour.
BP_DEVICE size_t operand_word(bool is_small, uint32_t slab_count, uint32_t token, uint32_t column) {
    const uint32_t lane = token % 8 * 4 + column / 32 % 4;
    const uint32_t pair = column % 32 / 2;
    const uint32_t word =
        is_small ? (pair / 4 * kWarpSize + lane) * 4 + pair % 4 : pair * kWarpSize + lane;
    const size_t slab = token / kBlockTokens * slab_count + column / kSlabColumns;
    return slab * kSlabWords + token % kBlockTokens / 8 * kOctetWords + word;
}

BP_DEVICE size_t operand_word(const ValueForms &value, uint32_t token, uint32_t column) {
    return operand_word(value.is_small, divide_up(value.width, kSlabColumns), token, column);
}

// In an operand of FP8, the word that holds four columns from this one on.
BP_DEVICE size_t fp8_operand_word(uint32_t slab_count, uint32_t token, uint32_t column) {
    const uint32_t run = column / 32 % 4;
    return operand_word(false, slab_count, token - token % 8, column - 32 * run) / 2 +
           token % 8 * 4 + run;
}

// A lane's columns of a slab, from a row of floats. Those past its end are zero.
BP_DEVICE void load_lane_columns(const float *row, uint32_t width, uint32_t first,
                                 float (&elements)[2 * kLanePairs]) {
    if (width % 4 == 0 && first + 2 * kLanePairs <= width) {
        BP_UNROLL
        for (uint32_t i = 0; i < 2 * kLanePairs; i += 4) {
            const float4 four = *reinterpret_cast<const float4 *>(row + first + i);
            memcpy(elements + i, &four, sizeof four);
        }
    } else {
        BP_UNROLL
        for (uint32_t i = 0; i < 2 * kLanePairs; ++i) {
            elements[i] = first + i < width ? row[first + i] : 0;
        }
    }
}

BP_DEVICE void write(const ValueForms &value, uint32_t token, uint32_t column, float x,
                     float scale = 1) {
    if (value.floats) {
        value.floats[size_t{token} * value.width + column] = x;
    }
    if (value.operand) {
        value.operand[2 * operand_word(value, token, column) + column % 2] =
            to_half(x * inverse_of_power(scale));
    }
    if (value.scales && column == 0) {
        value.scales[token] = scale;
    }
}

// `column` is even, and may lie in the operand's padding. The pair has been divided by its scale.
BP_DEVICE void write_operand_pair(const ValueForms &value, uint32_t token, uint32_t column,
                                  float2 pair) {
    reinterpret_cast<uint32_t *>(value.operand)[operand_word(value, token, column)] =
        to_halves(pair.x, pair.y);
}

} // namespace backplane::cuda
