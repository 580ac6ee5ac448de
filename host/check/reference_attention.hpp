// The reference for the kinds of attention, and for the indexer of sparse attention.
#pragma once

#include <functional>

#include "backplane/graph.h"
#include "reference_math.hpp"

namespace backplane::check {

// What a cache holds for one position: every head, side by side.
struct CacheSlot {
    std::vector<double> keys;
    std::vector<double> values;
};

// A node in a step. `slot` finds a position of a token's sequence in the node's cache.
struct AttentionContext {
    const bp_node &node;
    const bp_step &step;
    const std::vector<Matrix> &values;
    std::function<CacheSlot &(size_t token, uint32_t position)> slot;

    const Matrix &input(int index) const { return values.at(node.inputs[index]); }
};

// Returns the number of the first token after this one's sequence.
size_t sequence_end(const bp_step &step, size_t token);

Matrix attention(const AttentionContext &context, const bp_cache_info &cache, Row sinks);
Matrix encoder_attention(const AttentionContext &context);
Matrix latent_attention(const AttentionContext &context);

// For each token, the score of each block that is complete at its position.
using BlockScores = std::vector<std::vector<double>>;

BlockScores score_blocks(const AttentionContext &context);
Matrix choose_blocks(const BlockScores &scores, size_t count);

// Replaces each row of `exact` by the device's, where they differ only among near ties.
void adopt_near_ties(std::span<const float> actual, const BlockScores &scores, Matrix &exact);

} // namespace backplane::check
