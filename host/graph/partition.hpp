// Cuts a graph where it passes from one device or subgraph to another.
#pragma once

#include <optional>
#include <span>

#include "graph.hpp"

namespace backplane {

// Some nodes that run together on one device, with the values that enter and leave it.
struct Part {
    uint32_t device = 0;
    uint32_t subgraph = 0;
    std::vector<bp_node> nodes;
    std::vector<uint32_t> inputs;
    std::vector<uint32_t> outputs;
    std::optional<GraphLimits> limits; // if its steps are not those of the whole graph

    // `whole` is the graph that the part was cut from.
    bp_graph view(const Graph &whole) const;
};

// A node may move ahead of others that it does not depend on, if that saves a change of device.
std::vector<Part> partition(const Graph &graph, std::span<const uint32_t> node_devices);

} // namespace backplane
