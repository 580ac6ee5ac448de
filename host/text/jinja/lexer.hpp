// Cuts a template into tokens, with trim_blocks and lstrip_blocks, as transformers sets them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace backplane::jinja {

struct Token {
    enum class Type { text, word, string, number, end };

    // A word is a name, a sign, or one of {{ }} {% %}. A string has lost its quotes and escapes.
    Type type;
    std::string text;
    uint32_t line;
};

// The last token is of the type `end`.
std::vector<Token> lex(std::string_view source);

bool is_name(std::string_view word);

} // namespace backplane::jinja
