#include "node_devices.hpp"

#include <algorithm>
#include <stdexcept>

#include <fmt/core.h>

#include "backplane/helpers.h"

namespace backplane {

bool multiplies_experts(const bp_node &node) {
    return node.op == BP_OP_EXPERT_MATMUL || node.op == BP_OP_EXPERT_SUM;
}

std::vector<bool> find_expert_nodes(const Graph &graph) {
    std::vector<bool> result;
    std::vector<bool> is_per_expert(graph.values.size());
    for (const bp_node &node : graph.nodes) {
        result.push_back(node.op == BP_OP_EXPERT_MATMUL ||
                         std::ranges::any_of(node.inputs, [&](uint32_t input) {
                             return input != BP_NONE && is_per_expert[input];
                         }));
        is_per_expert[node.output] = result.back() && node.op != BP_OP_EXPERT_SUM;
    }
    return result;
}

std::vector<bool> find_tables(const Graph &graph) {
    std::vector<bool> is_table(graph.weights.size(), true);
    for (const bp_node &node : graph.nodes) {
        for (const uint32_t weight : node.weights) {
            if (weight != BP_NONE && node.op != BP_OP_EMBED) {
                is_table[weight] = false;
            }
        }
    }
    return is_table;
}

double used_share(const Graph &graph, const bp_node &node) {
    if (multiplies_experts(node)) {
        return graph.values[node.inputs[1]].width / 2.0 / graph.weights[node.weights[0]].depth;
    }
    return node.op == BP_OP_MATMUL || node.op == BP_OP_HEAD_MATMUL ? 1 : 0;
}

double multiplied_bytes(const Graph &graph, const bp_node &node) {
    const double share = used_share(graph, node);
    return share == 0
               ? 0
               : share * static_cast<double>(bp_weight_bytes(&graph.weights[node.weights[0]]));
}

std::vector<uint32_t> assign_nodes(const Graph &graph, std::span<const uint32_t> node_layers,
                                   std::span<const uint32_t> wished,
                                   std::span<const Device> devices) {
    const auto cpu = static_cast<uint32_t>(devices.size() - 1);
    const bp_graph view = graph.view();
    const std::vector<bool> of_experts = find_expert_nodes(graph);

    // Nodes that stay together share an entry, which the first of them fills.
    std::vector<uint32_t> cache_devices(graph.caches.size(), BP_NONE);
    std::vector<uint32_t> expert_devices(std::ranges::max(node_layers) + 1, BP_NONE);
    std::vector<uint32_t> result(graph.nodes.size(), BP_NONE);
    const auto entry_of = [&](size_t i) -> uint32_t & {
        if (of_experts[i]) {
            return expert_devices[node_layers[i]];
        }
        return graph.nodes[i].cache != BP_NONE ? cache_devices[graph.nodes[i].cache] : result[i];
    };

    for (size_t i = 0; i < graph.nodes.size(); ++i) {
        if (graph.nodes[i].op == BP_OP_SAMPLE) {
            continue;
        }
        uint32_t &device = entry_of(i);
        if (device == BP_NONE) {
            device = wished[i];
        }
        if (!devices[device].supports(view, graph.nodes[i])) {
            device = cpu;
        }
    }
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
        if (graph.nodes[i].op == BP_OP_SAMPLE) {
            result[i] = result[i - 1];
            continue;
        }
        result[i] = entry_of(i);
        if (result[i] == cpu && !devices[cpu].supports(view, graph.nodes[i])) {
            throw std::runtime_error(fmt::format(
                "no device can run the model's {}, not even {} ({}); choose another with --device",
                operation_name(graph.nodes[i].op), devices[cpu].id, devices[cpu].plugin_name));
        }
    }
    return result;
}

} // namespace backplane
