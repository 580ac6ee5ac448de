#pragma once

#include <string>
#include <string_view>

#include "token_spelling.hpp"

namespace backplane {

// The same text, whichever editor saved it: no byte order mark, a newline for every kind of line
// end, and none at the end.
inline std::string clean_saved_text(std::string_view bytes) {
    constexpr std::string_view byte_order_mark = "\uFEFF";
    bytes.remove_prefix(bytes.starts_with(byte_order_mark) ? byte_order_mark.size() : 0);
    std::string text = replace_all(replace_all(bytes, "\r\n", "\n"), "\r", "\n");
    if (text.ends_with('\n')) {
        text.pop_back();
    }
    return text;
}

} // namespace backplane
