// The arguments of the kernels for latent attention, and for the indexer of sparse attention.
#pragma once

#include "attention_arguments.hpp"

namespace backplane::cuda {

// A page of such a cache is a row of f16 for each position.
struct LatentCache {
    uint16_t *pages;
    uint32_t page_table;
    uint32_t width;
};

// The row of a token is its `latent` and then its `key`, which may have no columns.
struct StoreLatentArguments {
    StepArrays step;
    LatentCache cache;
    const float *latent;
    const float *key;
    uint32_t latent_width;
};

constexpr uint32_t kLargestLatent = 512;
constexpr uint32_t kLatentWarps = 8;
constexpr uint32_t kLatentQueries = 32; // of a block
constexpr uint32_t kMaxLatentSplits = 128;

// One query's softmax over a part of the context, before its division.
struct alignas(16) LatentPartial {
    float weighted[kLargestLatent];
    float highest;
    float total;
};

struct LatentAttentionArguments {
    StepArrays step;
    LatentCache cache;
    const float *queries;
    const float *rotated_queries;
    float *out;
    uint32_t head_count;
    uint32_t latent_width;
    float scale;

    // A block takes some queries of one run or, without runs, of one token, and a part of their
    // context.
    bool takes_runs;
    const uint32_t *decoded_tokens; // null for all tokens of the step
    uint32_t most_queries;          // of a run or a token
    uint32_t split_count;
    LatentPartial *partials; // [run or token][query][split]
};

struct HeadMatmulArguments {
    PackedMatrix matrices;
    const float *in;
    float *out;
    uint32_t tokens;
    uint32_t columns; // of one head's matrix
    uint32_t rows;
};

constexpr uint32_t kHeadMatmulWarps = 4;

// The indexer scores this many tokens at a time, which bounds the room for their scores.
constexpr uint32_t kIndexedTokens = 256;
constexpr uint32_t kIndexerThreads = 1024;

// All the indexer's queries of a token must fit the shared memory of any card.
constexpr uint32_t kMaxIndexerWidth = 8192;

// The elements from one token's queries to the next in shared memory, which spreads them over the
// banks.
constexpr uint32_t indexer_pitch(uint32_t width) {
    return (width + 63) / 64 * 64 + 32;
}

// The blocks that a warp scores at a time.
constexpr uint32_t kScoredBlocks = 16;

struct IndexerArguments {
    StepArrays step;
    LatentCache cache;
    const float *queries;
    uint32_t head_count;
    uint32_t block_size;
    uint32_t count; // of the blocks to choose
    uint32_t first_token;
    uint32_t token_count;
    uint32_t block_tokens; // at most 8, whose queries have at most twice kMaxIndexerWidth elements
    float *scores;         // `score_stride` for each token from the first on
    uint32_t score_stride;
    float *out;
};

// For making the lists of BP_OP_CHOOSE_BLOCKS into AttentionArguments::visible.
struct MarkArguments {
    StepArrays step;
    const float *lists;
    uint32_t count;
    uint32_t block_size;
    uint32_t *visible;
    uint32_t stride;
};

} // namespace backplane::cuda
