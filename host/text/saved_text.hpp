// Text as people save it in files, or type it.
#pragma once

#include <string>
#include <string_view>

namespace backplane {

// Returns the same text, whichever editor saved it: no byte order mark, a newline for every kind of
// line end, and none at the end.
std::string clean_saved_text(std::string_view bytes);

// Throws std::runtime_error unless `bytes` is UTF-8 text. The message begins with `source`.
void require_utf8(std::string_view bytes, std::string_view source);

} // namespace backplane
