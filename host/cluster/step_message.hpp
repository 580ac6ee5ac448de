// A step as it travels from rank to rank, without its activations.
#pragma once

#include <span>
#include <vector>

#include "sequences.hpp"

namespace backplane::cluster {

struct StepMessage {
    uint32_t subgraph;
    bp_step step; // has the rows that are wanted of each output port, but no matrices
    std::vector<PageCopy> copies; // to make before the step runs
};

std::vector<uint32_t> pack_step(const ModelGraph &model, const StepMessage &message);

// The step's arrays point into `words`.
StepMessage unpack_step(const ModelGraph &model, std::span<const uint32_t> words);

} // namespace backplane::cluster
