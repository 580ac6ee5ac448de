// How the ranks on one machine divide it. Each works this out alone, from what all could use.
#pragma once

#include <string>
#include <vector>

#include "device.hpp"

namespace backplane::cluster {

// By rank of the machine, the names of the GPUs or cores that it could use.
using Claims = std::vector<std::vector<std::string>>;

// Ranks with the same claim get a run of it each, or one thing each if it has too few. Any other
// claim is kept whole: the launcher or the user chose it.
Claims share_out(const Claims &claims);

// Of all but the CPU, which is last. Every route to a piece of hardware gives the same name.
std::vector<std::string> hardware_names(const std::vector<Device> &devices);

// Those devices of rank `own` that it keeps, each with that rank's part of its free memory.
std::vector<Device> own_devices(const std::vector<Device> &devices, const Claims &claims,
                                size_t own);

} // namespace backplane::cluster
