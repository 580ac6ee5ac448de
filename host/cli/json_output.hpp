// What --json prints.
#pragma once

#include <nlohmann/json.hpp>

namespace backplane {

using Json = nlohmann::ordered_json;

// Writes to standard output. Bytes that are not UTF-8, as in a token or a path, become U+FFFD.
void print_json(const Json &document);

} // namespace backplane
