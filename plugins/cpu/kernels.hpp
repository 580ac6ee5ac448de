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

// A chunk of activations, rounded to 16 bits, for float weights and many tokens.
constexpr uint32_t kShortColumns = 256;

struct alignas(64) ShortChunk {
    uint32_t pairs[kShortColumns / 2];
    float unit;
};

// The input of a matmul, in the forms that its weights need.
struct Activations {
    uint32_t columns;
    uint32_t tokens;
    const float *floats;           // [token][column]
    const ActivationChunk *chunks; // [chunk][token], with `chunk_stride` tokens in a row
    size_t chunk_stride;
    const ShortChunk *shorts; // likewise; null unless the matmul is to be in 16 bits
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

// Both are null in a variant that multiplies 16-bit integers no faster than floats.
struct ShortKernels {
    void (*round)(const float *row, uint32_t columns, ShortChunk *out, size_t chunk_stride);
    // Like MatrixKernels::multiply, for F32, F16 and BF16.
    void (*multiply)(bp_type type, const std::byte *strip, const Activations &activations,
                     StripSums *sums);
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

// Finite, so that a query which has seen nothing yet subtracts it without making a NaN.
constexpr float kBelowAnyScore = -1e30f;

// The blocks that one token attends to. They are set side by side, and then the token's own
// unfinished block, so that its context has fewer positions and no gaps.
struct ChosenBlocks {
    const float *numbers; // null if the token sees all
    uint32_t count;
    uint32_t size;
    uint32_t unfinished; // the number of that block
    bp_f16 *page;        // room for one head's part of a page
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
    const float *ahead; // how many later positions each token sees; may be null
    ChosenBlocks chosen;

    // For each query, the softmax before its division: the highest score, the sum of
    // exp(score - highest), and the values weighted by those.
    float *highest;
    float *total;
    float *weighted; // [query][padded_size]

    float *scratch; // (queries + padded_size) * BP_PAGE_TOKENS
};

// ---- Attention with a query in each lane

constexpr uint32_t kTileKeys = 64;
constexpr uint32_t kMaxLaneQueries = 128;
constexpr uint32_t kMaxPanelQueries = 64;

// Returns the scratch memory that each of these kernels needs for so many queries of this size.
[[gnu::always_inline]] constexpr size_t lane_scratch_bytes(size_t queries, size_t size) {
    return sizeof(float) * (size_t{kTileKeys} * kMaxPanelQueries +
                            2 * (queries + kValuePadding + kTileKeys) * size);
}

struct StridedRows {
    const float *data;
    size_t stride;
};

// Up to kMaxLaneQueries tokens of a sequence of `length`, from its token `first` on, for one head.
struct EncoderBlock {
    StridedRows queries; // of the block
    StridedRows keys;    // of the sequence, as are the values
    StridedRows values;
    float *out; // with the stride of the queries
    uint32_t head_size;
    uint32_t length;
    uint32_t first;
    uint32_t count;
    uint32_t window;
    float scale;
    float *scratch;
};

// One sequence's part of a latent cache. Each page begins with `page_rows` rows of `size`.
struct LatentRows {
    bp_f16 *page_zero;
    size_t page_stride;
    const uint32_t *pages;
    uint32_t page_rows;
    uint32_t size;
};

// What a part of a context weighs in a softmax: its highest score, and its sum of
// exp(score - highest).
struct SoftmaxWeight {
    float highest;
    float total;
};

// Up to kMaxLaneQueries queries, each one head of one token, over a range of positions.
struct LatentBlock {
    LatentRows cache;
    uint32_t latent_size;
    const float *queries;         // [query][latent_size], like `out`
    const float *rotated_queries; // [query][the rest of a cached row]
    uint32_t count;
    uint32_t head_count;
    uint32_t first_head; // of the first query, as is the position
    uint32_t first_position;
    uint32_t begin; // a multiple of kTileKeys
    uint32_t end;
    float scale;
    float *out;             // as if the range were the whole context
    SoftmaxWeight *weights; // [query]; may be null
    float *scratch;
};

// Consecutive tokens, over a range of the blocks that an indexer scores.
struct IndexerBlock {
    LatentRows cache;     // with a row for each block
    const float *queries; // [token][head][cache.size]
    uint32_t tokens;
    uint32_t head_count;
    uint32_t begin;
    uint32_t end;
    float *scores; // [token][block], with `score_stride` blocks in a row
    size_t score_stride;
    float *scratch;
};

// ---- Recurrent layers

// One token, for some channels.
struct Convolution {
    const float *rows[BP_MAX_TAPS]; // of the input, oldest first
    const float *taps;              // [tap][channel], with `tap_stride` channels in a row
    const float *biases;            // may be null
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

// Up to as many consecutive tokens as the delta rule takes, for one head of a selective scan.
struct ScanChunk {
    float *state; // state_size * head_size, in a layout of the kernel's
    uint32_t state_size;
    uint32_t head_size;
    float skip;

    uint32_t tokens;
    const float *inputs; // of the first token, like the next three
    const float *b;
    const float *c;
    float *out;
    size_t in_stride;
    size_t out_stride;
    float decays[kDeltaChunk];
    float steps[kDeltaChunk];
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
    const ShortKernels *shorts;

    void (*store_key_value)(const CachedHead &head, uint32_t position, const float *key,
                            const float *value);
    void (*attend)(const AttentionBlock &block);

    void (*attend_both_ways)(const EncoderBlock &block);
    // Writes `count` elements of row `index`, from `offset` on. Both are multiples of 16.
    void (*store_latent)(const LatentRows &rows, uint32_t index, uint32_t offset, const float *from,
                         uint32_t count);
    void (*attend_latent)(const LatentBlock &block);
    void (*score_blocks)(const IndexerBlock &block);

    void (*convolve)(const Convolution &convolution, float *out);
    void (*delta_rule)(const DeltaChunk &chunk);
    void (*scan)(const ScanChunk &chunk);
    uint32_t delta_chunk; // the most tokens that those two take

    void (*normalize)(const Norm &norm, const float *in, float *out);
    // Turns and scales the pairs of one head. `out` may not be `in`.
    void (*rotate)(const Rotation &rotation, float scale, const float *in, float *out);
    // The node is one whose result depends only on the same element of x0 and x1, or x1's only one.
    void (*elementwise)(const bp_node &node, const float *x0, const float *x1, float *out,
                        uint32_t width);
    // out += in * factor
    void (*add_scaled)(const float *in, float factor, float *out, uint32_t width);
    // The node is one of BP_OP_HADAMARD, and `signs` may be null.
    void (*hadamard)(const bp_node &node, const float *signs, const float *in, float *out,
                     uint32_t width);
    void (*top_k)(const float *row, uint32_t width, uint32_t count, float *out);

    const TileKernels *tiles; // null in a variant that has none
};

} // namespace backplane::cpu
