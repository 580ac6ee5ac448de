#include "saved_text.hpp"

#include <algorithm>
#include <stdexcept>

#include <fmt/core.h>

#include "token_spelling.hpp"
#include "utf8.hpp"

namespace backplane {

std::string clean_saved_text(std::string_view bytes) {
    constexpr std::string_view byte_order_mark = "\uFEFF";
    bytes.remove_prefix(bytes.starts_with(byte_order_mark) ? byte_order_mark.size() : 0);
    std::string text = replace_all(replace_all(bytes, "\r\n", "\n"), "\r", "\n");
    if (text.ends_with('\n')) {
        text.pop_back();
    }
    return text;
}

void require_utf8(std::string_view bytes, std::string_view source) {
    size_t end = 0; // of the valid text at the start
    while (end < bytes.size() && first_character(bytes.substr(end)).code_point > 0) {
        end += first_character(bytes.substr(end)).length;
    }

    // UTF-16 without a byte order mark can be valid UTF-8. But it has a zero in each ASCII
    // character, and a byte of up to 6 in each letter of the alphabets from Greek to Arabic.
    const auto low_bytes = std::ranges::count_if(bytes, [](unsigned char c) { return c <= 6; });
    const bool is_utf16 = bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff") ||
                          bytes.find('\0') != std::string_view::npos ||
                          (low_bytes > 1 && 2 * low_bytes >= std::ssize(bytes));
    if (is_utf16 || end < bytes.size()) {
        const std::string cause =
            is_utf16 ? "and may be UTF-16" : fmt::format("at byte {}", end + 1);
        throw std::runtime_error(
            fmt::format("{} is not UTF-8 text, {}; convert it to UTF-8", source, cause));
    }
}

} // namespace backplane
