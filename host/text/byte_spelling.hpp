// GPT-2's spelling of bytes, each as one visible character.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "utf8.hpp"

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

inline std::optional<char> byte_of_character(Character character) {
    static constexpr auto table = [] {
        std::array<std::optional<char>, 0x200> bytes{};
        for (size_t byte = 0; byte < code_point_of_byte.size(); ++byte) {
            bytes[static_cast<size_t>(code_point_of_byte[byte])] = static_cast<char>(byte);
        }
        return bytes;
    }();
    const auto index = static_cast<size_t>(character.code_point);
    return index < table.size() ? table[index] : std::nullopt;
}

inline std::string spell_bytes(std::string_view bytes) {
    std::string spelling;
    for (const char byte : bytes) {
        append_character(code_point_of_byte[static_cast<uint8_t>(byte)], spelling);
    }
    return spelling;
}

} // namespace backplane
