// JSON as the value that Python's json.loads would give a template.
#pragma once

#include <optional>

#include "value.hpp"

namespace backplane::jinja {

// Returns nothing if the text is not JSON, and throws Error if it is beyond the limits of values.
// Members keep their order, and all strings and keys are quoted.
std::optional<Value> from_json(std::string_view text);

} // namespace backplane::jinja
