// What the kernels of recurrent layers share.
#pragma once

#include "operand.cuh"

namespace backplane::cuda {

// The tokens of one sequence in a step, and its state.
struct Sequence {
    uint32_t first;
    uint32_t count;
    bool is_new; // so its state counts as zero
    float *state;

    BP_DEVICE Sequence(const StepArrays &step, const States &states, uint32_t index)
        : first(step.sequence_starts[index]), count(step.sequence_starts[index + 1] - first),
          is_new(step.positions[first] == 0) {
        state = states.pages +
                size_t{*page_table_of(step, states.page_table, index)} * states.page_floats;
    }
};

} // namespace backplane::cuda
