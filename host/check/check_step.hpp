// Defines a step that owns its arrays, so that a case can change any of them.
#pragma once

#include <vector>

#include "backplane/graph.h"

namespace backplane::check {

// The fields are those of bp_step.
struct Step {
    uint32_t sequence_count = 0;
    uint32_t page_stride = 0;
    std::vector<int32_t> tokens;
    std::vector<uint32_t> positions;
    std::vector<uint32_t> sequences;
    std::vector<uint32_t> selected;
    std::vector<uint32_t> page_tables;
    std::vector<std::vector<float>> inputs;
    std::vector<uint32_t> output_rows; // more rows than an output has stands for all of them
};

// Holds a copy of a step in the ABI's form. The destructor wipes it, which shows up a plugin that
// still reads what it had only borrowed.
class LentStep {
public:
    explicit LentStep(Step step, std::vector<float *> outputs = {});
    ~LentStep();
    LentStep(const LentStep &) = delete;
    LentStep &operator=(const LentStep &) = delete;

    bp_step view() const;

private:
    Step step_;
    std::vector<const float *> inputs_;
    std::vector<float *> outputs_;
};

} // namespace backplane::check
