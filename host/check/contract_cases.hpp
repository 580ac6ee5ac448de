// The rules of backplane/plugin.h that are not about arithmetic: sizes, lifetimes and errors.
#pragma once

#include <vector>

#include "conformance.hpp"

namespace backplane::check {

std::vector<DeviceCase> contract_cases();

} // namespace backplane::check
