// Cards that the user keeps from programs with CUDA_VISIBLE_DEVICES. Only CUDA obeys the variable,
// but whoever sets it means the card, not one route to it.
#pragma once

#include <span>

#include "device.hpp"

namespace backplane {

inline constexpr const char *hiding_variable = "CUDA_VISIBLE_DEVICES";

// `all` has every device of the registry, with `same_as` filled in.
bool is_hidden(const Device &device, std::span<const Device> all);

} // namespace backplane
