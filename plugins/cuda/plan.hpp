// A graph's phases, and where in scratch memory each of their values lies, in which form.
#pragma once

#include <map>

#include "attention_arguments.hpp"
#include "phases.hpp"

namespace backplane::cuda {

struct PlannedValue {
    bp_value shape{};
    size_t offset = 0;

    // Only matmuls read it, and its producer writes their f16 operand directly.
    bool is_operand = false;
    bool is_scaled = true; // as an operand

    bool is_stored = false; // or it exists only inside a phase
    bool chooses_experts = false;

    // Where its phase ends with Terms, it may leave them to the norm that the next begins with.
    bool is_summed_by_norm = false;
};

inline bool fits_plain_norm(uint32_t size) {
    return size % 2 == 0 && size <= 8 * kMaxNormThreads;
}

// Whether a matmul is a router's, which reads its input as floats.
inline bool scores_experts(const std::vector<PlannedValue> &values,
                           const plugin::Projection &projection) {
    return values[projection.output].chooses_experts && !projection.gate;
}

// Whether a matrix may be multiplied in FP8, which needs one scale for a slab of each row.
inline bool takes_fp8(const bp_weight_info &info) {
    return info.type == BP_TYPE_FP8_128 && (info.hints & BP_WEIGHT_FP8_ACTIVATIONS) != 0;
}

// RoPE nodes that agree in this share their angles.
inline std::array<uint32_t, 3> angle_key(const bp_node &rope) {
    return {rope.weights[0], rope.weights[1], rope.inputs[1]};
}

struct Plan {
    Plan(const bp_graph &graph, uint32_t multiprocessors);

    plugin::UpdatedNodes updated;
    FactorColumns factor_columns; // It is filled as `phases` is made, and so must come first.
    std::vector<plugin::Phase> phases;
    std::vector<PlannedValue> values;
    std::map<std::array<uint32_t, 3>, size_t> angle_offsets; // by angle_key

    // The most tokens of a sequence that take decode attention, which cannot look ahead.
    uint32_t most_decoded = kMaxDecodedTokens;

    // Room that a phase has to itself: a matmul's operand, or what blocks leave for the last.
    size_t workspace_offset = 0;

    size_t batches_offset = 0;      // of experts, which stay from one phase to the next
    size_t normalized_offset = 0;   // for norms that are fused with a router or attention
    size_t visible_offset = 0;      // see AttentionArguments
    size_t partial_sums_offset = 0; // of a split matmul, or of split prefill attention
    size_t reduced_offset = 0;      // see Updates

    size_t scratch_bytes = 0;
    size_t counter_count = 1; // for blocks to tell which of them is the last
};

// An operand's scales follow its elements, which take this many bytes.
size_t operand_element_bytes(size_t rows, uint32_t width);
size_t operand_bytes(size_t rows, uint32_t width);

// Into how many each of a large matmul's blocks is split. All of them then fit the card at once.
uint32_t matmul_splits(uint32_t blocks, uint32_t slab_count, uint32_t multiprocessors);

// Into how many parts the columns of an update's A are cut, where each part takes so many blocks.
uint32_t reduction_parts(uint32_t blocks, uint32_t slab_count, uint32_t multiprocessors);

// Decode attention takes a token's query heads in groups, and splits the keys and values of each
// group over blocks.
uint32_t decode_head_groups(const bp_cache_info &cache, uint32_t query_width);
uint32_t decode_splits(uint32_t head_groups, uint32_t max_pages, uint32_t multiprocessors);

// Into how many parts prefill cuts a context of so many pages. Of the `blocks` in the grid of one
// part, those that are not `busy` end at once.
uint32_t prefill_splits(uint32_t blocks, uint32_t busy, uint32_t pages, uint32_t multiprocessors);

// The cache in which an encoder's attention keeps its keys and values for one step.
bp_cache_info encoder_cache(const bp_graph &graph, const bp_node &node);

// The most blocks that an indexer chooses among, and the words of a bit for each position.
uint32_t max_blocks(const bp_graph &graph, const bp_node &indexer);
uint32_t visible_words(const bp_graph &graph);

} // namespace backplane::cuda
