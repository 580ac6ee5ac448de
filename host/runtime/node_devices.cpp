#include "node_devices.hpp"

#include <algorithm>
#include <stdexcept>

#include <fmt/core.h>

namespace backplane {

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

std::vector<uint32_t> assign_nodes(const Graph &graph, std::span<const uint32_t> node_layers,
                                   std::span<const LayerDevices> layers,
                                   std::span<const Device> devices) {
    const auto cpu = static_cast<uint32_t>(devices.size() - 1);
    const bp_graph view = graph.view();
    const std::vector<bool> of_experts = find_expert_nodes(graph);

    // Nodes that stay together share an entry, which the first of them fills.
    std::vector<uint32_t> cache_devices(graph.caches.size(), BP_NONE);
    std::vector<uint32_t> expert_devices(layers.size(), BP_NONE);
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
            const LayerDevices &layer = layers[node_layers[i]];
            device = of_experts[i] ? layer.experts : layer.device;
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
