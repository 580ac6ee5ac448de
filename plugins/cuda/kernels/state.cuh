// What the kernels of recurrent layers share.
#pragma once

#include "operand.cuh"

namespace backplane::cuda {

// The tokens of one sequence in a step, and its state.
struct Sequence {
    uint32_t first;
    uint32_t count;
    bool is_new; // so its state counts as zero
    bool wants_history;
    const States &states;
    const uint32_t *pages;
    float *state;

    BP_DEVICE Sequence(const StepArrays &step, const States &all, uint32_t index)
        : first(step.sequence_starts[index]), count(step.sequence_starts[index + 1] - first),
          is_new(step.positions[first] == 0), states(all),
          pages(page_table_of(step, all.page_table, index)), state(state_before(0)) {
        wants_history = all.keeps_history && count >= 2 &&
                        count <= min(BP_MAX_HISTORY + 1U, *step.page_stride) && pages[1] != BP_NONE;
    }

    // Returns the page for the state before the last so many tokens.
    BP_DEVICE float *state_before(uint32_t tokens) const {
        return states.pages + size_t{__ldg(pages + tokens)} * states.page_floats;
    }
};

} // namespace backplane::cuda
