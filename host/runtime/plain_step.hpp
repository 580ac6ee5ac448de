// A step of one sequence for a graph that reads no tokens and has no cache, and its timing.
#pragma once

#include <functional>
#include <span>

#include "session.hpp"

namespace backplane {

class PlainStep {
public:
    explicit PlainStep(uint32_t max_tokens);

    // The graph has one output, of which `output_rows` are wanted. The step is valid until the next
    // call, and as long as `inputs` is.
    bp_step make(uint32_t token_count, std::span<const float *const> inputs, float *output,
                 uint32_t output_rows);

private:
    std::vector<int32_t> tokens_;
    std::vector<uint32_t> zeros_;
    std::vector<uint32_t> positions_;
    float *output_ = nullptr;
    uint32_t output_rows_ = 0;
};

// Runs a step, and returns how long that took by the host's clock.
double step_seconds(Program &program, const bp_step &step);

// Returns the least that `measure` returns. It is called until its results add up to `enough`
// seconds, but at most ten times.
double shortest_seconds(double enough, const std::function<double()> &measure);

} // namespace backplane
