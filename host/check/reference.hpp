// Every operation of backplane/graph.h, in float64 and as plainly as it can be written.
#pragma once

#include <array>
#include <map>
#include <span>
#include <vector>

#include "graph.hpp"
#include "reference_attention.hpp"
#include "reference_math.hpp"

namespace backplane::check {

// Stands where a session would: it holds the weights and caches of graphs that share their tables.
class Reference {
public:
    void set_weight(uint32_t index, const bp_weight_info &info, std::span<const std::byte> bytes);
    bool has_weight(uint32_t index) const { return weights_.contains(index); }
    void copy_page(uint32_t cache, uint32_t from, uint32_t to);

    // Returns every value of the graph, by index, and leaves step.outputs alone. The caller
    // replaces each BP_PREVIOUS_CHOICE by its token, since among near ties the choice is the
    // device's.
    std::vector<Matrix> run(const Graph &graph, const bp_step &step,
                            std::span<const bp_sampling> sampling = {});

    // Returns the scores from which an indexer chose this value in the last run.
    const BlockScores &block_scores(uint32_t value) const { return block_scores_.at(value); }

private:
    using Page = std::array<CacheSlot, BP_PAGE_TOKENS>;

    CacheSlot &slot(const Graph &graph, uint32_t cache, const bp_step &step, size_t token,
                    uint32_t position);
    std::span<double> state(const Graph &graph, const bp_node &node, const bp_step &step,
                            size_t token);
    std::span<const double> optional_vector(uint32_t weight) const;

    std::map<uint32_t, Matrix> weights_;
    std::map<uint32_t, std::map<uint32_t, Page>> caches_;                // by cache, then by page
    std::map<uint32_t, std::map<uint32_t, std::vector<double>>> states_; // likewise
    std::map<uint32_t, BlockScores> block_scores_;
};

} // namespace backplane::check
