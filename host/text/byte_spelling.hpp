// Reads back GPT-2's spelling of bytes.
#pragma once

#include <array>
#include <optional>

#include "spell_bytes.hpp"
#include "utf8.hpp"

namespace backplane {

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

} // namespace backplane
