// A model's forward pass as a graph, before it is placed on devices.
#pragma once

#include "graph.hpp"
#include "model.hpp"
#include "session.hpp"

namespace backplane {

// The caches that one page table addresses.
struct PageGroup {
    uint32_t kind = BP_CACHE_ATTENTION; // with BP_CACHE_STATE, a sequence has one page
    uint32_t window = 0;                // no token sees this many positions back; 0 for no limit

    bool operator==(const PageGroup &) const = default;
};

// The output ports of a language model. Each has a row for each selected token.
constexpr const char *logits_port = "logits";
constexpr const char *top_k_port = "top_k";
constexpr const char *sample_port = "sample";

struct ModelGraph {
    Graph graph;                        // without limits or page counts
    std::vector<WeightSource> sources;  // parallel to graph.weights
    std::vector<PageGroup> page_groups; // by bp_cache_info.page_table

    // Placement moves whole layers. The embedding belongs to the first, and the output head counts
    // as one more after the last.
    std::vector<uint32_t> node_layers;
    uint32_t layer_count = 0;
    bool has_head = true; // as all have but the slices of a model that end before it

    // Subgraph 0 serves texts of any length, unless this is above 0. Then texts of up to so many
    // tokens take subgraph 1, and what the one has cached is of no use to the other.
    uint32_t short_context = 0;

    uint32_t trained_context = 0;
    bool can_exceed_context = true; // false where positions index a table

    uint32_t movable_layers() const { return layer_count + (has_head ? 1 : 0); }
    uint32_t vocabulary_size() const { return graph.values[graph.output(logits_port)].width; }
};

// `context` is the one that was asked for, or 0 for the model's own.
ModelGraph build_model_graph(const Model &model, uint32_t candidate_count, uint32_t context = 0);

} // namespace backplane
