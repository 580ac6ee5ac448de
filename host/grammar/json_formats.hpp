// The values of JSON Schema's keyword `format`.
#pragma once

#include <optional>
#include <string_view>

#include "spelling.hpp"

namespace backplane::grammar {

// Returns the strings of a format, or nothing if JSON Schema does not define that format.
std::optional<Regex> strings_of_format(std::string_view name, Spelling &spelling);

} // namespace backplane::grammar
