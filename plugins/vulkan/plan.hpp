// A graph's phases, and where in scratch memory everything lies.
#pragma once

#include "backplane/scratch.hpp"
#include "handover.hpp"
#include "waves.hpp"

namespace backplane::vulkan {

struct Plan {
    explicit Plan(const bp_graph &graph);

    std::vector<plugin::Phase> phases;
    Waves waves;
    Handovers handovers;
    std::vector<bp_value> shapes; // by value, like `offsets`
    std::vector<uint64_t> offsets;

    size_t step_offset = 0;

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
