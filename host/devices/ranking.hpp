// Which route stands for each piece of hardware, and which devices are used unless others are
// named.
#pragma once

#include <vector>

#include "device.hpp"

namespace backplane {

// Fills in `same_as` and `is_default` anew, by preference and then by rank.
void rank_devices(std::vector<Device> &devices);

} // namespace backplane
