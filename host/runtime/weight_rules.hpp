// Applies the user's rules, which send weights to devices by their names.
#pragma once

#include "layout.hpp"

namespace backplane {

// Returns for each weight the device of the first rule that matches its name, or BP_NONE. Throws
// std::invalid_argument for a rule with a bad pattern, or with a device that is not in use.
std::vector<uint32_t> apply_weight_rules(const PlacementTask &task);

} // namespace backplane
