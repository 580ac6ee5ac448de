// Gives each node a device that supports it, from the devices that were wished for.
#pragma once

#include <span>

#include "device.hpp"
#include "graph.hpp"

namespace backplane {

bool multiplies_experts(const bp_node &node);

// Returns for each node whether it is a matmul of experts, or lies between two of them.
std::vector<bool> find_expert_nodes(const Graph &graph);

// Returns for each weight whether nothing but embeddings names it.
std::vector<bool> find_tables(const Graph &graph);

// Returns the share of a node's matrix that one token is multiplied by, or 0 if it has none.
double used_share(const Graph &graph, const bp_node &node);

// Returns the bytes of that share.
double multiplied_bytes(const Graph &graph, const bp_node &node);

// The last device is the CPU, and takes what the others decline. A layer's experts stay together,
// and so do the nodes that share a cache. Throws if the CPU declines too. BP_OP_SAMPLE follows
// the node before it even to a device that declines it, since the host can sample in its place.
std::vector<uint32_t> assign_nodes(const Graph &graph, std::span<const uint32_t> node_layers,
                                   std::span<const uint32_t> wished,
                                   std::span<const Device> devices);

} // namespace backplane
