#include "console.hpp"

#include <locale>

#include <fmt/core.h>

namespace backplane {
namespace {

// Returns the length of the UTF-8 character that `text` begins with, or 0 if it begins with none.
size_t character_length(std::string_view text) {
    using Utf8 = std::codecvt<char32_t, char, std::mbstate_t>;
    static const Utf8 &utf8 = std::use_facet<Utf8>(std::locale::classic());
    std::mbstate_t state{};
    return static_cast<size_t>(utf8.length(state, text.data(), text.data() + text.size(), 1));
}

// C0 controls and DEL take one byte, and C1 controls two.
bool is_control(std::string_view character) {
    return character < " " || character == "\x7f" ||
           (character >= "\xc2\x80" && character <= "\xc2\x9f");
}

} // namespace

std::string escape_controls(std::string_view text) {
    std::string escaped;
    while (!text.empty()) {
        const size_t length = character_length(text);
        const std::string_view character = text.substr(0, length == 0 ? 1 : length);
        text.remove_prefix(character.size());
        if (character == "\n" || character == "\t" || (length != 0 && !is_control(character))) {
            escaped += character;
        } else if (character != "\r") {
            escaped += fmt::format("\\x{:02x}", static_cast<unsigned char>(character.back()));
        }
    }
    return escaped;
}

bool write_text(std::FILE *stream, std::string_view text) {
    const std::string shown = is_terminal(stream) ? escape_controls(text) : std::string(text);
    return std::fwrite(shown.data(), 1, shown.size(), stream) == shown.size() &&
           std::fflush(stream) == 0;
}

} // namespace backplane
