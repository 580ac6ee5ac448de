// Measures from how many tokens a step is faster with its weights streamed than on the CPU.
#pragma once

#include <functional>

#include "placement.hpp"

namespace backplane {

// Times the node with the largest streamed matrix on both devices, which takes some tens of
// milliseconds, and scales that to all of them. Returns UINT32_MAX if streaming never pays.
// `compile` makes the program of a part, with the weights that its device has already.
uint32_t measure_stream_threshold(const Placement &placement, std::span<const Device> devices,
                                  const std::function<Program(const Part &)> &compile);

} // namespace backplane
