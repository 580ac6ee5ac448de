// A graph's phases, and where in scratch memory everything lies.
#pragma once

#include "backplane/scratch.hpp"
#include "backplane/updates.hpp"
#include "handover.hpp"

namespace backplane::vulkan {

// A barrier takes longer than a small dispatch. So neighbouring phases that need nothing from each
// other, such as the norms of queries and keys, form a wave with one barrier after it.
struct Waves {
    explicit Waves(const std::vector<plugin::Phase> &phases);

    bool ends_wave(size_t phase) const {
        return phase + 1 == of_phase.size() || of_phase[phase + 1] != of_phase[phase];
    }

    // Each wave as one phase with all its reads and writes, so that none of those share memory.
    std::vector<plugin::Phase> joined;
    std::vector<size_t> of_phase;
};

struct Plan {
    Plan(const bp_graph &graph, Path path);

    plugin::UpdatedNodes updated;
    std::vector<plugin::Phase> phases;
    Waves waves;
    Handovers handovers;
    std::vector<bp_value> shapes; // by value, like `offsets`
    std::vector<uint64_t> offsets;

    size_t step_offset = 0;
    size_t reduced_offset = 0; // see Reduction

    // Room that a phase has to itself. A product's operand can be needed both as floats and as
    // bytes, and the second then starts at `second_operand_offset`.
    size_t workspace_offset = 0;
    size_t second_operand_offset = 0;

    // Beside the operands of experts: their sorted blocks. And products that are yet to be summed.
    size_t blocks_offset = 0;
    size_t products_offset = 0;

    size_t scratch_bytes = 0;
};

} // namespace backplane::vulkan
