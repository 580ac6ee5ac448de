// For plugins written in C++: questions about a graph that every complete backend asks. No part of
// the ABI.
#pragma once

#include <algorithm>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "backplane/adapter.hpp"

namespace backplane::plugin {

// A graph's inputs or outputs.
inline std::vector<uint32_t> ports(const bp_array &array) {
    std::vector<uint32_t> values(array.count);
    for (uint32_t i = 0; i < array.count; ++i) {
        values[i] = *static_cast<const uint32_t *>(bp_element(&array, i));
    }
    return values;
}

// Every flag of graph.h.
constexpr uint32_t kAllFlags = 2 * BP_STATE_HISTORY - 1;

// What a plugin has kernels for.
struct Abilities {
    std::span<const uint32_t> operations;
    bool (*knows_type)(bp_type type); // of a matrix
    bool quantized_caches = false;    // attention caches of BP_TYPE_Q8_0, beside those of F16
    uint32_t flags = BP_EMBED_BY_POSITION | BP_SHARES_AMONG_ALL;
    uint32_t last_activation = BP_ACTIVATION_SIGMOID; // it has all up to this one
};

// Returns the flags that an operation can have.
inline uint32_t flags_of(uint32_t op) {
    constexpr std::pair<uint32_t, uint32_t> kFlags[] = {
        {BP_OP_EMBED, BP_EMBED_BY_POSITION | BP_EMBED_BY_INPUT},
        {BP_OP_RMS_NORM, BP_NORM_BY_GROUPS},
        {BP_OP_ROPE, BP_ROPE_BY_COORDINATES},
        {BP_OP_ATTENTION, BP_ATTENTION_AHEAD | BP_ATTENTION_BY_BLOCKS},
        {BP_OP_ROUTE_EXPERTS, BP_SHARES_AMONG_ALL | BP_ROUTE_BY_SIGMOID | BP_ROUTE_BY_GROUPS},
        {BP_OP_CAUSAL_CONVOLUTION,
         BP_CONVOLUTION_BIASED | BP_CONVOLUTION_DILATED | BP_STATE_HISTORY},
        {BP_OP_GATED_DELTA_RULE, BP_STATE_HISTORY},
        {BP_OP_SELECTIVE_SCAN, BP_STATE_HISTORY},
        {BP_OP_HADAMARD, BP_HADAMARD_INVERSE},
    };
    const auto *row = std::ranges::find(kFlags, op, &std::pair<uint32_t, uint32_t>::first);
    return row == std::end(kFlags) ? 0 : row->second;
}

// Returns whether a node keeps to a plugin's abilities, and to the enumerators of graph.h.
inline bool is_known(const bp_graph &graph, const bp_node &node, const Abilities &abilities) {
    const uint32_t known_flags = flags_of(node.op) & abilities.flags;
    if (std::ranges::count(abilities.operations, node.op) == 0 ||
        (node.flags & ~known_flags) != 0) {
        return false;
    }
    const auto has_cache = [&](uint32_t kind, bp_type type) {
        const bp_cache_info *cache = bp_graph_cache(&graph, node.cache);
        return cache->kind == kind && cache->type == type;
    };
    const uint32_t function = node.parameters.activation.function;
    switch (node.op) {
    case BP_OP_EMBED:
    case BP_OP_MATMUL:
    case BP_OP_EXPERT_MATMUL:
    case BP_OP_EXPERT_SUM:
        return abilities.knows_type(bp_graph_weight(&graph, node.weights[0])->type);
    case BP_OP_HEAD_MATMUL:
        return bp_graph_weight(&graph, node.weights[0])->type == BP_TYPE_F16;
    case BP_OP_ACTIVATION:
    case BP_OP_GATED_ACTIVATION:
        return function <= abilities.last_activation;
    case BP_OP_ROPE:
        return node.parameters.rope.pairing <= BP_ROPE_HALVES;
    case BP_OP_ATTENTION:
        return has_cache(BP_CACHE_ATTENTION, BP_TYPE_F16) ||
               (abilities.quantized_caches && has_cache(BP_CACHE_ATTENTION, BP_TYPE_Q8_0));
    case BP_OP_CAUSAL_CONVOLUTION:
        return has_cache(BP_CACHE_STATE, BP_TYPE_F32) &&
               (function <= abilities.last_activation || function == BP_NONE);
    case BP_OP_GATED_DELTA_RULE:
        return has_cache(BP_CACHE_STATE, BP_TYPE_F32) &&
               node.parameters.delta.order <= BP_HEADS_TILED;
    case BP_OP_SELECTIVE_SCAN:
        return has_cache(BP_CACHE_STATE, BP_TYPE_F32);
    case BP_OP_LATENT_ATTENTION:
    case BP_OP_CHOOSE_BLOCKS:
        return has_cache(BP_CACHE_LATENT, BP_TYPE_F16);
    case BP_OP_POOL_ROWS:
        return node.parameters.pool.kind <= BP_POOL_JOIN;
    }
    return true; // the plugin has named the operation, and it has no type or enumerator to check
}

// Ends a plugin's switch over operations, which a node that it supports never leaves.
[[noreturn]] inline void refuse_operation(const bp_node &node) {
    throw Failure(BP_UNSUPPORTED, "operation " + std::to_string(node.op) + " has no kernel");
}

// Throws unless the plugin's own `supports`, which gets no device, accepts every node.
inline void require_support(const bp_graph &graph, decltype(bp_plugin::supports) supports) {
    for (uint32_t i = 0; i < graph.nodes.count; ++i) {
        if (!supports(nullptr, &graph, bp_graph_node(&graph, i))) {
            throw Failure(BP_UNSUPPORTED, "node " + std::to_string(i) + " is not supported");
        }
    }
}

// Returns the graph's BP_OP_SAMPLE node, or null if it has none.
inline const bp_node *sampling_node(const bp_graph &graph) {
    const uint32_t count = graph.nodes.count;
    const bp_node *last = count > 0 ? bp_graph_node(&graph, count - 1) : nullptr;
    return last && last->op == BP_OP_SAMPLE ? last : nullptr;
}

// Returns the value of the graph's last BP_OP_TOP_K node, or BP_NONE.
inline uint32_t last_top_k(const bp_graph &graph) {
    for (uint32_t i = graph.nodes.count; i > 0; --i) {
        if (const bp_node *node = bp_graph_node(&graph, i - 1); node->op == BP_OP_TOP_K) {
            return node->output;
        }
    }
    return BP_NONE;
}

// Returns the value that BP_PREVIOUS_CHOICE refers to, or BP_NONE. Each row opens with its choice.
inline uint32_t choice_value(const bp_graph &graph) {
    const bp_node *sampling = sampling_node(graph);
    return sampling ? sampling->output : last_top_k(graph);
}

// Tells how many of a value's first rows a step must compute. Where only the host reads the value,
// as it does the top k beside a sampled token, those are the rows that the step asks for.
class NeededRows {
public:
    NeededRows(const bp_graph &graph, uint32_t value)
        : shape_(*bp_graph_value(&graph, value)),
          port_(value == choice_value(graph) ? BP_NONE : bp_find_port(&graph.outputs, value)) {
        for (uint32_t i = 0; i < graph.nodes.count; ++i) {
            if (std::ranges::count(bp_graph_node(&graph, i)->inputs, value) != 0) {
                port_ = BP_NONE;
            }
        }
    }

    uint32_t in(const bp_step &step) const {
        return port_ == BP_NONE ? bp_row_count(&shape_, &step) : step.output_rows[port_];
    }

private:
    bp_value shape_;
    uint32_t port_; // BP_NONE if every row is needed
};

// The sum of the sizes of the weights and caches that these graphs name, each counted once.
template <class WeightBytes, class CacheBytes>
uint64_t stored_bytes(std::span<const bp_graph *const> graphs, WeightBytes weight_bytes,
                      CacheBytes cache_bytes) {
    std::set<uint32_t> weights_seen{BP_NONE};
    std::set<uint32_t> caches_seen{BP_NONE};
    uint64_t bytes = 0;
    for (const bp_graph *graph : graphs) {
        for (uint32_t i = 0; i < graph->nodes.count; ++i) {
            const bp_node *node = bp_graph_node(graph, i);
            for (const uint32_t weight : node->weights) {
                if (weights_seen.insert(weight).second) {
                    bytes += weight_bytes(*bp_graph_weight(graph, weight));
                }
            }
            if (caches_seen.insert(node->cache).second) {
                bytes += cache_bytes(*bp_graph_cache(graph, node->cache));
            }
        }
    }
    return bytes;
}

} // namespace backplane::plugin
