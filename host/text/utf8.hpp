#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include <utf8proc.h>

namespace backplane {

struct Character {
    int32_t code_point; // negative for a byte that starts no valid character
    size_t length;      // at least 1

    bool is_valid() const { return code_point >= 0; }
};

inline bool is_ascii(char byte) {
    return static_cast<uint8_t>(byte) < 0x80;
}

// `text` is not empty.
inline Character first_character(std::string_view text) {
    if (is_ascii(text.front())) {
        return {text.front(), 1};
    }
    int32_t code_point = -1;
    const auto length = utf8proc_iterate(reinterpret_cast<const uint8_t *>(text.data()),
                                         static_cast<utf8proc_ssize_t>(text.size()), &code_point);
    return length > 0 ? Character{code_point, static_cast<size_t>(length)} : Character{-1, 1};
}

// Names the two bytes around a position.
inline size_t byte_pair_at(std::string_view text, size_t position) {
    return size_t{static_cast<uint8_t>(text[position - 1])} << 8 |
           static_cast<uint8_t>(text[position]);
}

inline void append_character(int32_t code_point, std::string &text) {
    std::array<uint8_t, 4> bytes{};
    const auto length = static_cast<size_t>(utf8proc_encode_char(code_point, bytes.data()));
    text.append(reinterpret_cast<const char *>(bytes.data()), length);
}

// Visits, in order, the longest runs of valid UTF-8 and each byte between them.
template <class RunVisitor, class ByteVisitor>
void for_each_run(std::string_view text, RunVisitor visit_run, ByteVisitor visit_byte) {
    size_t start = 0;
    for (size_t end = 0; end < text.size();) {
        const Character character = first_character(text.substr(end));
        if (!character.is_valid()) {
            if (end > start) {
                visit_run(text.substr(start, end - start));
            }
            visit_byte(text.substr(end, 1));
            start = end + 1;
        }
        end += character.length;
    }
    if (start < text.size()) {
        visit_run(text.substr(start));
    }
}

} // namespace backplane
