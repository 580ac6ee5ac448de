// Searching in a text that is still being written.
#pragma once

#include <algorithm>
#include <string_view>

namespace backplane {

// Returns where `tag` is in `text`, or else where it may be if more text follows.
inline size_t possible_start(std::string_view text, std::string_view tag) {
    size_t start = text.find(tag);
    if (start == std::string_view::npos) {
        start = text.size() - std::min(text.size(), tag.size());
        while (!tag.starts_with(text.substr(start))) {
            ++start;
        }
    }
    return start;
}

inline size_t leading_spaces(std::string_view text) {
    return std::min(text.find_first_not_of(" \t\r\n"), text.size());
}

inline std::string_view without_trailing_spaces(std::string_view text) {
    return text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
}

} // namespace backplane
