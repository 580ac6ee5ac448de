// Checks backplane/offload.h. Experts that stream or sit in slots must give what the device makes
// of resident ones, which other cases compare with the reference.
#pragma once

#include "device.hpp"

namespace backplane::check {

// Does nothing for a type that the device declines. With a `lender`, the streamed weights are
// offered its copies, and the function returns whether they took them. Throws Mismatch.
bool check_offloading(const Device &device, uint32_t threads, bp_type type,
                      const Device *lender = nullptr);

} // namespace backplane::check
