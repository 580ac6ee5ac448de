#include "partition.hpp"

#include <algorithm>

namespace backplane {
namespace {

void add_once(std::vector<uint32_t> &values, uint32_t value) {
    if (std::ranges::find(values, value) == values.end()) {
        values.push_back(value);
    }
}

// A node moves no further than about a layer, so that its result is not kept for long.
constexpr size_t max_moved_nodes = 32;

// Returns the nodes in an order that stays on each device for as long as any node is ready there.
std::vector<size_t> order_by_device(const Graph &graph, std::span<const uint32_t> node_devices) {
    const size_t count = graph.nodes.size();
    std::vector<size_t> order;
    std::vector<bool> is_taken(count);
    std::vector<bool> is_awaited(graph.values.size());
    for (const bp_node &node : graph.nodes) {
        is_awaited[node.output] = true;
    }
    const auto can_move = [&](const bp_node &node) {
        return node.cache == BP_NONE && node.op != BP_OP_SAMPLE &&
               std::ranges::none_of(node.inputs, [&](uint32_t input) {
                   return input != BP_NONE && is_awaited[input];
               });
    };
    for (size_t first = 0; first < count; ++first) {
        if (is_taken[first]) {
            continue;
        }
        const uint32_t subgraph = graph.subgraph_of(graph.nodes[first].output);
        size_t passed = 0;
        for (size_t i = first; i < count && passed < max_moved_nodes; ++i) {
            const bp_node &node = graph.nodes[i];
            if (is_taken[i]) {
                continue;
            }
            if (node_devices[i] == node_devices[first] &&
                graph.subgraph_of(node.output) == subgraph && (passed == 0 || can_move(node))) {
                order.push_back(i);
                is_taken[i] = true;
                is_awaited[node.output] = false;
            } else {
                ++passed;
            }
        }
    }
    return order;
}

} // namespace

bp_graph Part::view(const Graph &whole) const {
    bp_graph result = whole.view(nodes, inputs, outputs);
    if (limits) {
        result.max_tokens = limits->max_tokens;
        result.max_selected = limits->max_selected;
        result.max_sequences = limits->max_sequences;
        result.max_pages = limits->max_pages;
    }
    return result;
}

std::vector<Part> partition(const Graph &graph, std::span<const uint32_t> node_devices) {
    std::vector<Part> parts;
    // The part that makes each value; none for the graph's inputs.
    std::vector<size_t> writers(graph.values.size(), BP_NONE);
    for (const size_t i : order_by_device(graph, node_devices)) {
        const bp_node &node = graph.nodes[i];
        const uint32_t subgraph = graph.subgraph_of(node.output);
        if (parts.empty() || parts.back().device != node_devices[i] ||
            parts.back().subgraph != subgraph) {
            parts.push_back({.device = node_devices[i], .subgraph = subgraph});
        }
        for (const uint32_t input : node.inputs) {
            if (input != BP_NONE && writers[input] != parts.size() - 1) {
                add_once(parts.back().inputs, input);
                if (writers[input] != BP_NONE) {
                    add_once(parts[writers[input]].outputs, input);
                }
            }
        }
        parts.back().nodes.push_back(node);
        writers[node.output] = parts.size() - 1;
    }
    for (const uint32_t output : graph.outputs) {
        add_once(parts[writers[output]].outputs, output);
    }
    return parts;
}

} // namespace backplane
