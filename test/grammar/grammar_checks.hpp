// Checks which texts a grammar allows.
#pragma once

#include "test_vocabulary.hpp"
#include "testing.hpp"

namespace backplane::test {

using Kind = GrammarSource::Kind;
using Texts = std::vector<std::string>;

inline const Tokenizer &vocabulary() {
    static const Tokenizer tokenizer = test_tokenizer();
    return tokenizer;
}

inline std::shared_ptr<const Grammar> compiled(Kind kind, const std::string &text) {
    static const GrammarCompiler compiler = test_compiler(vocabulary());
    if (text.size() < 4096) {
        keep_fuzz_seed("grammar", static_cast<char>(kind) + text);
    }
    return compiler.compile({kind, text});
}

// Feeds the text byte by byte, except that the bytes 3 and 4 stand for the tokens of those numbers.
inline bool matches(const Grammar &grammar, std::string_view text) {
    const auto constraint = grammar.start();
    for (const char byte : text) {
        const bool is_marker = byte == call_token || byte == quote_token;
        const int32_t token = static_cast<uint8_t>(byte) + (is_marker ? 0 : first_byte_token);
        if (!allows(*constraint, token)) {
            return false;
        }
        constraint->accept(token);
    }
    return allows(*constraint, end_token);
}

inline void check_texts(Kind kind, const std::string &source, const Texts &good, const Texts &bad) {
    INFO(source);
    const auto grammar = compiled(kind, source);
    for (const std::string &text : good) {
        INFO("must allow " << text);
        CHECK(matches(*grammar, text));
    }
    for (const std::string &text : bad) {
        INFO("must not allow " << text);
        CHECK(!matches(*grammar, text));
    }
}

inline void check_refusal(Kind kind, const std::string &source, const std::string &words) {
    INFO(source.substr(0, 200));
    std::string message;
    try {
        compiled(kind, source);
    } catch (const std::invalid_argument &error) {
        message = error.what();
    }
    CHECK_THAT(message, has_text(words));
}

inline std::string repeated(std::string_view text, size_t count) {
    std::string result;
    while (count-- > 0) {
        result += text;
    }
    return result;
}

} // namespace backplane::test
