// Times each operation at the shapes of a model of 8 billion weights.
#pragma once

#include <string>
#include <vector>

#include "device.hpp"

namespace backplane::check {

struct Workload {
    std::string name; // "matmul q4_0"
    uint32_t op;
    bp_type type; // BP_NONE for any that the device has, or for none
};

struct Timing {
    uint32_t tokens = 0;
    double seconds = 0; // of one node, and the shortest of several steps
    double bytes = 0;
    double operations = 0;
    bool has_transfers = false; // the plugin has no profile that would tell them apart
};

std::vector<Workload> all_workloads();

// Times steps of 1, 32 and 512 tokens, and leaves out those that would take many seconds. Returns
// nothing for an operation that the device declines.
std::vector<Timing> time_workload(const Device &device, uint32_t threads, const Workload &workload);

} // namespace backplane::check
