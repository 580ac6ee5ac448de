// Finds the low-rank updates that adapters add to matmuls: y = W x + B (mask * (A x)). The kernels
// of W compute them too, so that an adapter costs no phase of its own.
#pragma once

#include <map>
#include <vector>

#include "backplane/fusion.hpp"

namespace backplane::cuda {

// All updates of one input have the same A and the same mask.
struct Update {
    uint32_t reduction; // the weight A, which is F16
    uint32_t expansion; // the weight B, likewise
    uint32_t mask;      // an input of the graph, or BP_NONE
};

struct UpdatedNodes {
    explicit UpdatedNodes(const bp_graph &graph);

    // Returns null for a matmul of `nodes` that has no update.
    const Update *of(const bp_node &matmul) const {
        const auto found = updates.find(matmul.output);
        return found == updates.end() ? nullptr : &found->second;
    }

    // Returns one of the phase's updates, or null.
    const Update *any_of(const plugin::FusedLinear &linear) const;

    std::vector<bp_node> nodes;         // the graph's, without those that make up the updates
    std::map<uint32_t, Update> updates; // by the output of W's node among those
    uint32_t largest_rank = 0;
};

} // namespace backplane::cuda
