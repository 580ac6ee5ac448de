// The border between the two halves of a CPU plugin.
//
// kernels/ is compiled once for each instruction set, and is reached only through this table of
// constants. Everything else is compiled for the baseline, so a variant can be opened and can
// decline on any processor.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backplane/graph.h"
#include "backplane/strips.hpp"

namespace backplane::cpu {

using namespace strips;

constexpr size_t kCacheLine = 64;

// Prefetches into the L2 cache, which can wait for more lines at once than the L1: on Zen 4, 4-bit
// weights stream a quarter faster so. The address is only a hint, and may lie outside the object.
//
// GCC 12 drops a call to this as having no effect, unless it is inlined first.
[[gnu::always_inline]] inline void prefetch(const void *base, ptrdiff_t offset) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
    __builtin_prefetch(reinterpret_cast<const char *>(address), /*rw=*/0, /*locality=*/2);
}

// ---- Matmuls

// 32 activations, rounded to 8 bits.
struct ActivationGroup {
    int8_t quants[kGroupColumns];
    float scale;
    float sum; // of the rounded activations, which a weight's offset multiplies
    float half_sums[2];
    uint32_t centring[2]; // for each half, -32 times the sum of its quants; see Dot
};

// Kernels go through the columns a chunk at a time, so that its weights stay in the L1 cache for
// all tokens.
constexpr uint32_t kChunkGroups = 8;
constexpr uint32_t kChunkColumns = kChunkGroups * kGroupColumns;

struct ActivationChunk {
    ActivationGroup groups[kChunkGroups];
};

// The input of a matmul, in the forms that its weights need.
struct Activations {
    uint32_t columns;
    uint32_t tokens;
    const float *floats;           // [token][column]
    const ActivationChunk *chunks; // [chunk][token], with `chunk_stride` tokens in a row
    size_t chunk_stride;
};

// The results of one strip for one token.
struct alignas(64) StripSums {
    float rows[kStripRows];
};

struct MatrixKernels {
    // sums[token] += strip * activations[token]
    void (*multiply)(const std::byte *strip, const Activations &activations, StripSums *sums);
    // Null for floats, which are never repacked.
    void (*decode_row)(const std::byte *strip, uint32_t row, uint32_t columns, float *out);
};

// What becomes of a strip's sums: out = activation(gates) * sums + residual, or without gates
// activation(sums) + residual.
struct Epilogue {
    const StripSums *sums;
    const StripSums *gates; // may be null
    uint32_t activation;    // BP_ACTIVATION_* or BP_NONE
    const float *residual;  // may be null
    float *out;
    size_t stride; // from one token to the next, in `residual` and `out`
    uint32_t rows;
    uint32_t tokens;
};

// ---- Matmuls on tiles

constexpr uint32_t kTileTokens = 16;
constexpr uint32_t kGroupPairs = kGroupColumns / 2;

// Tiles read and write this many tokens. What they make of those past the last means nothing.
[[gnu::always_inline]] constexpr uint32_t whole_tiles(uint32_t tokens) {
    return (tokens + kTileTokens - 1) / kTileTokens * kTileTokens;
}

// 32 activations as BF16. Word i has columns i and i + 16, which spares both factors a shuffle.
struct alignas(64) TileGroup {
    uint32_t pairs[kGroupPairs];
};

struct TileActivations {
    uint32_t columns;
    uint32_t tokens;
    const TileGroup *groups;     // [group][token], with `group_stride` tokens in a row
    const TileGroup *remainders; // likewise, what their rounding left out; only for float weights
    size_t group_stride;
};

// Consecutive strips of a matrix.
struct StripRun {
    bp_type type;
    const std::byte *strips;
    size_t strip_bytes;
    uint32_t count;
};

struct TileKernels {
    // `remainders` may be null.
    void (*round)(const float *row, uint32_t columns, TileGroup *groups, TileGroup *remainders,
                  size_t group_stride);
    // sums[strip][token] += strip * activations[token], with whole_tiles(tokens) in a row
    void (*multiply)(const StripRun &run, const TileActivations &activations, StripSums *sums);
};

// ---- Attention

// Values are padded to whole vectors of the widest variant.
constexpr uint32_t kValuePadding = 16;

// The elements that share a scale in a quantized cache.
constexpr uint32_t kCacheGroup = 32;

// One head of one sequence. In each page it has keys as [head_size][BP_PAGE_TOKENS], so that a
// lane is a position, and then values as [BP_PAGE_TOKENS][padded_size]. Where it is
// quantized those are bytes, and the scales of the keys and then of the values follow, each as
// [group of kCacheGroup elements][BP_PAGE_TOKENS].
struct CachedHead {
    bp_f16 *page_zero;
    size_t page_stride;
    const uint32_t *pages;
    uint32_t head_size;
    uint32_t padded_size;
    bool is_quantized;
};

// Queries of consecutive tokens that read the same head, over a range of its positions.
struct AttentionBlock {
    CachedHead head;
    const float *queries; // [tokens][heads_per_token][head_size], already scaled
    uint32_t tokens;
    uint32_t heads_per_token;
    uint32_t first_position; // of the first token
    uint32_t begin;          // a multiple of BP_PAGE_TOKENS
    uint32_t end;
    uint32_t window;
    float soft_cap;

    // For each query, the softmax before its division: the highest score, the sum of
    // exp(score - highest), and the values weighted by those.
    float *highest;
    float *total;
    float *weighted; // [query][padded_size]

    float *scratch; // (queries + padded_size) * BP_PAGE_TOKENS
};

// ---- Recurrent layers

// One token, for some channels.
struct Convolution {
    const float *rows[BP_MAX_TAPS]; // of the input, oldest first
    const float *taps;              // [tap][channel], with `tap_stride` channels in a row
    size_t tap_stride;
    uint32_t tap_count;
    uint32_t channels;
    uint32_t activation; // BP_ACTIVATION_* or BP_NONE
};

// The most tokens that any variant takes through the delta rule at once.
constexpr uint32_t kDeltaChunk = 8;

// Consecutive tokens, for one head.
struct DeltaChunk {
    float *state; // key_size * value_size, in a layout of the kernel's
    uint32_t key_size;
    uint32_t value_size;
    float epsilon;

    uint32_t tokens;
    const float *queries; // of the first token, like the next three
    const float *keys;
    const float *values;
    float *out;
    size_t in_stride;
    size_t out_stride;
    float decays[kDeltaChunk];
    float strengths[kDeltaChunk];

    float *scratch; // 3 * kDeltaChunk * key_size
};

// ---- Rows

struct Norm {
    const float *gain;
    const float *bias; // may be null
    float epsilon;
    bool centred; // layer norm, not RMS norm
    uint32_t size;
};

struct Rotation {
    const float *cosines; // [pair_count], like `sines`
    const float *sines;
    uint32_t pair_count;
    uint32_t pairing;
};

struct Kernels {
    MatrixKernels (*matrix)(bp_type type);
    void (*quantize)(const float *row, uint32_t columns, ActivationChunk *out, size_t chunk_stride);
    void (*finish_strip)(const Epilogue &epilogue);

    void (*store_key_value)(const CachedHead &head, uint32_t position, const float *key,
                            const float *value);
    void (*attend)(const AttentionBlock &block);

    void (*convolve)(const Convolution &convolution, float *out);
    void (*delta_rule)(const DeltaChunk &chunk);
    uint32_t delta_chunk; // the most tokens that it takes

    void (*normalize)(const Norm &norm, const float *in, float *out);
    // Turns and scales the pairs of one head. `out` may not be `in`.
    void (*rotate)(const Rotation &rotation, float scale, const float *in, float *out);
    // The node is one whose result depends only on the same element of x0 and x1, or x1's only one.
    void (*elementwise)(const bp_node &node, const float *x0, const float *x1, float *out,
                        uint32_t width);
    void (*top_k)(const float *row, uint32_t width, uint32_t count, float *out);

    const TileKernels *tiles; // null in a variant that has none
};

} // namespace backplane::cpu
