// Gives each node a device, from the devices that the layers were given.
#pragma once

#include <span>

#include "device.hpp"
#include "graph.hpp"

namespace backplane {

struct LayerDevices {
    uint32_t device;
    uint32_t experts;
};

// Returns for each node whether it is a matmul of experts, or lies between two of them.
std::vector<bool> find_expert_nodes(const Graph &graph);

// The last device is the CPU, and takes what the others decline. A layer's experts stay together,
// and so do the nodes that share a cache. Throws if the CPU declines too. BP_OP_SAMPLE follows
// the node before it even to a device that declines it, since the host can sample in its place.
std::vector<uint32_t> assign_nodes(const Graph &graph, std::span<const uint32_t> node_layers,
                                   std::span<const LayerDevices> layers,
                                   std::span<const Device> devices);

} // namespace backplane
