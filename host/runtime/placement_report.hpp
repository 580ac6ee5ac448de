// Tells people what a placement has chosen.
#pragma once

#include "placement.hpp"

namespace backplane {

// Returns one line with the devices and their layers.
std::string placement_line(const Placement &placement, std::span<const Device> devices);

// With --verbose, names what each device declines, and counts the splits and the memory.
void log_placement_details(const Placement &placement, std::span<const Device> devices);

} // namespace backplane
