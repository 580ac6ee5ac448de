#include "partition.hpp"

#include <algorithm>

namespace backplane {
namespace {

void add_once(std::vector<uint32_t> &values, uint32_t value) {
    if (std::ranges::find(values, value) == values.end()) {
        values.push_back(value);
    }
}

} // namespace

std::vector<Part> partition(const Graph &graph, std::span<const uint32_t> node_devices) {
    std::vector<Part> parts;
    // The part that makes each value; none for the graph's inputs.
    std::vector<size_t> writers(graph.values.size(), BP_NONE);
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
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
