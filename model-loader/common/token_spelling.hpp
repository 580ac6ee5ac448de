// Says how a GGUF vocabulary classes and spells its tokens.
#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace backplane {

// These are the elements of the array tokenizer.ggml.token_type.
enum class TokenType : uint8_t {
    normal = 1,
    unknown = 2,
    control = 3,      // prints nothing, and is found in text only on request
    user_defined = 4, // spelled as plain text, and always found in text as a whole
    unused = 5,
    byte = 6,
};

// SentencePiece spells a space so.
constexpr std::string_view space_mark = "\u2581";

// "<0x0A>" gives '\n'.
inline std::optional<char> byte_of_token(std::string_view spelling) {
    uint8_t byte = 0;
    if (spelling.size() == 6 && spelling.starts_with("<0x") && spelling.ends_with('>') &&
        std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr == &spelling[5]) {
        return static_cast<char>(byte);
    }
    return std::nullopt;
}

inline std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
    std::string result;
    for (size_t found = text.find(from); found != std::string_view::npos; found = text.find(from)) {
        result.append(text.substr(0, found)).append(to);
        text.remove_prefix(found + from.size());
    }
    return result.append(text);
}

} // namespace backplane
