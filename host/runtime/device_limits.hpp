// Measures the most that a device does in a second, as its plugin shows it on one large Q8_0
// matmul: with one token that is bound by memory, and with many by arithmetic.
#pragma once

#include <optional>

#include "device.hpp"

namespace backplane {

struct DeviceLimits {
    double bytes_per_second = 0;
    double operations_per_second = 0;
};

// Takes about a second, and up to 1 GiB. Returns nothing if the plugin cannot time the matmul.
std::optional<DeviceLimits> measure_limits(const Device &device, uint32_t threads);

// Returns whether a device multiplies by such a matrix faster than the CPU does, with the transfers
// included. It times a piece of it for some milliseconds. A device that fails there is not faster.
bool outruns(const Device &device, const Device &cpu, bp_weight_info matrix, uint32_t threads);

} // namespace backplane
