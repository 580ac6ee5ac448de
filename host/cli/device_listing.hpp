// Devices, unused cards and plugins, as `--list-devices --json` prints them.
#pragma once

#include "json_output.hpp"
#include "registry.hpp"

namespace backplane {

Json device_listing(const Registry &registry);

} // namespace backplane
