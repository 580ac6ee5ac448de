// Every operation of backplane/graph.h, in float64 and as plainly as it can be written.
#pragma once

#include <array>
#include <map>
#include <span>
#include <vector>

#include "graph.hpp"
#include "reference_math.hpp"

namespace backplane::check {

// What a cache holds for one position: every head, side by side.
struct CacheSlot {
    std::vector<double> keys;
    std::vector<double> values;
};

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

private:
    using Page = std::array<CacheSlot, BP_PAGE_TOKENS>;

    Matrix attention(const Graph &graph, const bp_node &node, const bp_step &step,
                     const std::vector<Matrix> &values);
    std::span<double> state(const Graph &graph, uint32_t cache, const bp_step &step, size_t token);
    std::span<const double> optional_vector(uint32_t weight) const;

    std::map<uint32_t, Matrix> weights_;
    std::map<uint32_t, std::map<uint32_t, Page>> caches_;                // by cache, then by page
    std::map<uint32_t, std::map<uint32_t, std::vector<double>>> states_; // likewise
};

} // namespace backplane::check
