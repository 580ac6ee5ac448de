#pragma once

#include <cstdint>

namespace backplane {

// These are the values of GGUF's key expert_gating_func, which says how a router's scores become
// the weights of experts.
constexpr uint32_t softmax_gating = 1;
constexpr uint32_t sigmoid_gating = 2;

} // namespace backplane
