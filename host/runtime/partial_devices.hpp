// Keeps a device that lacks some operations from making a model slower.
#pragma once

#include "layout.hpp"

namespace backplane {

// Gives the CPU each run of nodes that a device was left with between nodes that it declined, if
// the run saves less time than the way there and back takes. A device that the user named keeps
// all that it supports.
void leave_short_runs(const Graph &graph, std::span<const uint32_t> wished,
                      std::span<const Device> devices, std::vector<uint32_t> &node_devices);

// Returns whether the graph should run faster with this device than on the CPU alone. That holds
// for a device that the user named, and for one that runs whole layers. Any other must keep some
// long runs, and beat the CPU at a matmul of the model, which this function times.
bool is_worth_using(const PlacementTask &task, const Graph &graph, uint32_t device);

} // namespace backplane
