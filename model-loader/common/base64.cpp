#include "base64.hpp"

#include <algorithm>
#include <array>
#include <cstdint>

namespace backplane {
namespace {

constexpr std::string_view base64_digits =
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

constexpr std::string_view base64_spaces = " \t\r\n";

// Holds -1 for a character that is no digit.
constexpr std::array<int8_t, 256> base64_values = [] {
    std::array<int8_t, 256> values{};
    values.fill(-1);
    for (size_t digit = 0; digit < base64_digits.size(); ++digit) {
        values[static_cast<uint8_t>(base64_digits[digit])] = static_cast<int8_t>(digit);
    }
    return values;
}();

} // namespace

void append_base64(std::span<const std::byte> bytes, std::string &text) {
    const size_t start = text.size();
    text.resize(start + (bytes.size() + 2) / 3 * 4);
    char *out = text.data() + start;
    for (size_t first = 0; first < bytes.size(); first += 3) {
        const size_t count = std::min<size_t>(3, bytes.size() - first);
        uint32_t group = 0;
        for (size_t i = 0; i < 3; ++i) {
            group = group << 8 | (i < count ? std::to_integer<uint32_t>(bytes[first + i]) : 0);
        }
        for (size_t i = 0; i < 4; ++i) {
            *out++ = i <= count ? base64_digits[group >> (18 - 6 * i) & 63] : '=';
        }
    }
}

std::optional<std::string> from_base64(std::string_view text) {
    text = text.substr(0, text.find_last_not_of("= \t\r\n") + 1);
    std::string bytes;
    bytes.reserve(text.size() / 4 * 3 + 2);
    uint32_t group = 0;
    int bits = 0;
    for (const char letter : text) {
        if (const int8_t value = base64_values[static_cast<uint8_t>(letter)]; value >= 0) {
            group = group << 6 | static_cast<uint32_t>(value);
            bits += 6;
        } else if (base64_spaces.find(letter) == std::string_view::npos) {
            return std::nullopt;
        }
        if (bits >= 8) {
            bits -= 8;
            bytes += static_cast<char>(group >> bits);
        }
    }
    return bits == 6 ? std::nullopt : std::optional(std::move(bytes));
}

} // namespace backplane
