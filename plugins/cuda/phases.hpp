// Groups a graph's nodes into phases: as the kit does, and further where these kernels can.
#pragma once

#include <map>

#include "backplane/updates.hpp"

namespace backplane::cuda {

// By the output of a projection whose `residual` is a factor instead: its first column there.
using FactorColumns = std::map<uint32_t, uint32_t>;

std::vector<plugin::Phase> make_phases(const bp_graph &graph, const plugin::UpdatedNodes &updated,
                                       FactorColumns &factor_columns);

// Returns the operation of a phase's node, or of its first matmul.
uint32_t operation_of(const plugin::Phase &phase);

// Returns whether a phase has one matmul, with neither a gate nor an activation.
bool is_plain_sum(const plugin::FusedLinear &linear);

} // namespace backplane::cuda
