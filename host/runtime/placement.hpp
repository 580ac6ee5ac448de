// Decides, before anything is loaded, which device runs what and how long the context can be.
#pragma once

#include "device_memory.hpp"
#include "engine_options.hpp"
#include "model_graph.hpp"
#include "partition.hpp"

namespace backplane {

// A default context is never made shorter than this.
constexpr uint32_t least_context = 512;

// A layer whose experts the CPU holds, and a GPU caches. Both of its parts take a row for each use
// of an expert, and so a routing with one choice.
struct CachedExperts {
    size_t part = 0;        // the CPU's among Placement::parts, for which the two stand in
    uint32_t rows_port = 0; // among that part's inputs; the other one is the routing
    uint32_t expert_count = 0;
    uint32_t slot_count = 0;
    Part hits;
    Part misses;

    // Each weight of the experts, and the weight that has slots for it.
    std::vector<std::pair<uint32_t, uint32_t>> weights;
};

struct Placement {
    Graph graph; // the model's, with limits and page counts
    std::vector<Part> parts;

    // Another way through the graph, for steps of `stream_from` tokens or more. May be empty.
    std::vector<Part> streaming_parts;
    uint32_t stream_from = 0; // 0 until it is measured
    uint32_t streaming_device = 0;

    std::vector<CachedExperts> cached_experts;

    // Where a fixed split is the start, the same caches and limits with a cache of experts, to
    // which the pipeline changes if the routing shows that it pays.
    std::shared_ptr<Placement> with_expert_cache;

    uint32_t context = 0;
    uint32_t cache_tokens = 0;          // of a shared cache
    std::vector<uint32_t> layer_counts; // by device; the output head counts as one
    uint32_t cpu_expert_layers = 0;     // that are on a GPU but for their experts
    std::vector<uint32_t> page_counts;  // by page group
    uint32_t history_pages = 0;         // of those for states
    bool gpu_holds_caches = false;      // of the CPU's layers
    bool cpu_holds_tables = false;      // the embeddings of a GPU's layers
    uint32_t declined_nodes = 0;        // that the CPU takes from the others, experts aside
    uint32_t ruled_weights = 0;         // that the options' rules have moved

    // The estimates, by device. The CPU's includes what the others take of the host's memory.
    std::vector<uint64_t> bytes;

    // Without this, loading fails where a device refuses a part that it had said it supports.
    bool cpu_takes_refused_parts = true;

    std::shared_ptr<SharedSessions> sessions; // those of the options, which may be null

    // Whoever loads the model keeps its claims to those bytes here.
    std::vector<std::shared_ptr<MemoryClaim>> claims;
};

// The last device is the CPU, which takes the layers that do not fit the others and the nodes that
// they do not support. Throws if the model cannot be made to fit. A context or a shared cache whose
// size the options leave open gets at most `max_tokens`, which moves no layer.
Placement place(const ModelGraph &model, std::span<const Device> devices,
                const EngineOptions &options, uint32_t max_tokens = UINT32_MAX);

// Returns the `max_tokens` that halves the placement's cache, or nothing if the options fix its
// size or it is as small as it may get.
std::optional<uint32_t> smaller_cache(const Placement &placement, const EngineOptions &options);

inline uint32_t pages_for(uint32_t tokens) {
    return static_cast<uint32_t>((uint64_t{tokens} + BP_PAGE_TOKENS - 1) / BP_PAGE_TOKENS);
}

} // namespace backplane
