// The arguments of the kernels for attention, and the sizes of their blocks.
#pragma once

#include "kernel_arguments.hpp"

namespace backplane::cuda {

// An RMS norm of each head.
struct HeadNorm {
    const float *gain; // null where there is none
    float epsilon;
};

struct AttentionArguments {
    StepArrays step;
    const float *queries;
    const float *keys; // null where an earlier node has stored them
    const float *values;
    HeadNorm norms[3]; // of those three; only decode takes them
    Rotation query_rotation;
    Rotation key_rotation;
    const float *sinks;
    ValueForms out;

    uint16_t *cache; // see cache.cuh
    bool is_quantized;
    uint32_t page_table;
    uint32_t head_count;
    uint32_t head_size;
    uint32_t padded_size; // 64, 128, 256 or 512
    uint32_t group_size;  // query heads for each cached head

    float scale;
    float soft_cap;
    uint32_t window;

    // Each token's count of the later positions that it sees; only prefill takes it. May be null.
    const float *ahead;

    // With BP_ATTENTION_BY_BLOCKS, decode reads the blocks that these lists have.
    const float *lists;
    uint32_t list_length;
    uint32_t block_size;

    // Prefill has them as `visible_stride` words for each token, with a bit for each position that
    // it may see. May be null.
    const uint32_t *visible;
    uint32_t visible_stride;

    // An encoder's tokens see both ways, and only prefill takes them. Its cache lasts for one
    // phase, and has the step's tokens in their order, with no page table.
    bool encodes;

    // Prefill: a block takes kPrefillQueries queries of one run of tokens.
    uint32_t stage_count;
    uint32_t run_blocks;
    uint32_t split_count; // of each block's pages, which another kernel then merges
    uint16_t *widened;    // room for a quantized cache as f16

    // Decode: the blocks of a token split its context, and the last to finish merges.
    const uint32_t *decoded_tokens; // null for all tokens of the step
    uint32_t *arrivals;

    float *partials; // of the splits
};

// What a head takes of a page, in units of 16 bits.
constexpr uint32_t cached_head_halves(uint32_t padded_size, bool is_quantized) {
    return BP_PAGE_TOKENS * (is_quantized ? padded_size + 2 * padded_size / 32 : 2 * padded_size);
}

constexpr uint32_t kStoredPieces = 2; // of 32 elements, by a block of store_keys
constexpr uint32_t kAttentionWarps = 8;

// Where decode has more blocks than the card holds, smaller ones hide more of each other's waiting.
constexpr uint32_t kBatchedAttentionWarps = 4;
constexpr uint32_t kLargestBatchedHead = 128;

constexpr uint32_t kPrefillQueries = 16 * kAttentionWarps;
constexpr uint32_t kMaxSplits = 32;

// A sequence with this few tokens in a step, such as one with a draft, takes decode attention for
// each. Their queries would leave most of a block of prefill attention idle.
constexpr uint32_t kMaxDecodedTokens = 8;

// The query heads of one block in decode, which is as many as the tensor cores take.
constexpr uint32_t kDecodeHeads = 8;

// Prefill takes the largest heads in parts, as neither registers nor shared memory hold more.
constexpr uint32_t part_size(uint32_t padded_size) {
    return padded_size <= 256 ? padded_size : 256;
}

// Up to this size of a head, a stage of Hopper's ring has both the keys and the values of a page.
constexpr uint32_t kLargestWholePage = 128;

// Tokens of one sequence are cut into runs of this many. All their queries are then a whole number
// of blocks, whatever the size of a group.
constexpr uint32_t kRunTokens = kPrefillQueries;

} // namespace backplane::cuda
