// The sets of characters that regular expressions know by name.
#pragma once

#include <optional>
#include <string_view>

#include "interval_set.hpp"
#include "limits.hpp"

namespace backplane::grammar {

// Knows Unicode's general categories, such as L and Lu, "s" for \s, and POSIX's names for ASCII.
std::optional<IntervalSet> find_character_class(std::string_view name);

// Adds the upper and the lower case of each member.
IntervalSet with_other_cases(const IntervalSet &set, Budget &budget);

} // namespace backplane::grammar
