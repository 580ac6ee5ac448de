// Cuts a graph where it passes from one device or subgraph to another.
#pragma once

#include <span>

#include "graph.hpp"

namespace backplane {

// A run of consecutive nodes on one device, with the values that enter and leave it.
struct Part {
    uint32_t device = 0;
    uint32_t subgraph = 0;
    std::vector<bp_node> nodes;
    std::vector<uint32_t> inputs;
    std::vector<uint32_t> outputs;

    // `whole` is the graph that the part was cut from.
    bp_graph view(const Graph &whole) const { return whole.view(nodes, inputs, outputs); }
};

std::vector<Part> partition(const Graph &graph, std::span<const uint32_t> node_devices);

} // namespace backplane
