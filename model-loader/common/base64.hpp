// Base64 with the standard alphabet of RFC 4648.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace backplane {

void append_base64(std::span<const std::byte> bytes, std::string &text);

// Returns nothing for a text that is not base64. White space and the padding are optional.
std::optional<std::string> from_base64(std::string_view text);

} // namespace backplane
