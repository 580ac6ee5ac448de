// Makes the two parts that stand in for a layer's experts, where a GPU caches some of them.
#pragma once

#include "placement.hpp"

namespace backplane {

// A step with more uses of experts is nearly long enough to stream, and copying a row for each use
// would take much of what the GPU saves.
constexpr uint32_t max_expert_uses = 2048;

// Returns whether the part takes rows and their routing to the sum of their experts, and no more.
bool has_only_experts(const Part &part);

// Adds to the placement's cached experts, with new values and weights in its graph. Does nothing
// unless the part has just the experts of one layer, and the GPU supports them.
void cache_experts(Placement &placement, size_t part, uint32_t slot_count, uint32_t gpu,
                   std::span<const Device> devices);

} // namespace backplane
