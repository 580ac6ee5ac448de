// Translates the blocks of Mamba-2 that hybrid models have.
#pragma once

#include "architecture.hpp"

namespace backplane::huggingface {

struct Mamba2Shape {
    uint32_t heads;
    uint32_t head_size;
    uint32_t groups;
    uint32_t state_size;
    uint32_t taps;
};

// `step_limits` holds the least and the greatest step, unless it is absent. Returns the rules for
// the block, which `prefix` names, such as "layers.*.mamba".
std::vector<TensorRule> translate_mamba2(const Keys &keys, const Mamba2Shape &shape,
                                         const JsonNode &step_limits, const std::string &prefix);

} // namespace backplane::huggingface
