// GPT-2's spelling of bytes, each as one visible character.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace backplane {

// Visible Latin-1 characters stand for themselves, and the other bytes, in order, for U+0100 on.
inline constexpr auto code_point_of_byte = [] {
    std::array<int32_t, 256> table{};
    int32_t spare = 0x100;
    for (int32_t byte = 0; int32_t &code_point : table) {
        const bool is_visible = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
        code_point = is_visible ? byte : spare++;
        ++byte;
    }
    return table;
}();

inline std::string spell_bytes(std::string_view bytes) {
    std::string spelling;
    for (const char byte : bytes) {
        const int32_t code_point = code_point_of_byte[static_cast<uint8_t>(byte)];
        if (code_point >= 0x80) { // None takes more than two bytes of UTF-8.
            spelling += static_cast<char>(0xc0 | code_point >> 6);
        }
        spelling += static_cast<char>(code_point < 0x80 ? code_point : 0x80 | (code_point & 0x3f));
    }
    return spelling;
}

} // namespace backplane
