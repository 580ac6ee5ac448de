// The chat formats that llama.cpp knows by name, for models whose files have no template.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace backplane {

// Returns the format as a Jinja template, or nothing for a name that is unknown.
std::optional<std::string> named_template(std::string_view name);

std::vector<std::string_view> template_names();

} // namespace backplane
