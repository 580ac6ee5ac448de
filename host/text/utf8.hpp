#pragma once

#include <cstdint>
#include <string_view>

#include <utf8proc.h>

namespace backplane {

struct Character {
    int32_t code_point; // negative for a byte that starts no valid character
    size_t length;      // at least 1

    bool is_valid() const { return code_point >= 0; }
};

// `text` is not empty.
inline Character first_character(std::string_view text) {
    int32_t code_point = -1;
    const auto length = utf8proc_iterate(reinterpret_cast<const uint8_t *>(text.data()),
                                         static_cast<utf8proc_ssize_t>(text.size()), &code_point);
    return length > 0 ? Character{code_point, static_cast<size_t>(length)} : Character{-1, 1};
}

} // namespace backplane
