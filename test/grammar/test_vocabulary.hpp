// A vocabulary for the tests and the fuzzer of grammars.
#pragma once

#include <fmt/core.h>

#include "grammar.hpp"

namespace backplane::test {

constexpr int32_t end_token = 2;
constexpr int32_t call_token = 3;  // <tool_call>, a marker that has a text
constexpr int32_t quote_token = 4; // <|"|>
constexpr int32_t first_byte_token = 5;

// After the bytes come all texts of up to three characters from a few, and some longer ones. So
// tokens cross the ends of terminals in every way, and some have the same bytes as others.
inline Tokenizer test_tokenizer() {
    StringList tokens;
    for (const char *name : {"<unk>", "<s>", "</s>", "<tool_call>", "<|\"|>"}) {
        tokens.push_back(name);
    }
    std::vector<int32_t> types = {2, 3, 3, 4, 3};
    for (int byte = 0; byte < 256; ++byte) {
        tokens.push_back(fmt::format("<0x{:02X}>", byte));
    }
    types.resize(tokens.size(), 6);
    const std::string few[] = {"a", "b", "1", "\"", ",", ":", "}", "\u2581", "\u00e9"};
    for (const std::string &first : few) {
        tokens.push_back(first);
        for (const std::string &second : few) {
            tokens.push_back(first + second);
            for (const std::string &third : few) {
                tokens.push_back(first + second + third);
            }
        }
    }
    for (const char *text : {"aaaaaaaaaaaa", "abababab\",", "aaaaaaaaaaaaaaaaaaaaaaaab", "{\"a\":",
                             "\":\"ab\",\"", "\\n\\\"", "\\u00", "null]", "[[1,", "))", "(("}) {
        tokens.push_back(text);
    }
    types.resize(tokens.size(), 1);

    Metadata metadata;
    metadata.set("tokenizer.ggml.model", "llama");
    metadata.set("tokenizer.ggml.scores", std::vector<float>(tokens.size()));
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.token_type", types);
    metadata.set("tokenizer.ggml.add_space_prefix", false);
    return Tokenizer(metadata);
}

inline GrammarCompiler test_compiler(const Tokenizer &tokenizer) {
    return {tokenizer, {&end_token, 1}, tokenizer.size()};
}

inline bool allows(Constraint &constraint, int32_t token) {
    return (constraint.mask()[token / 32] >> (token % 32) & 1) != 0;
}

// Returns the first allowed token from `start` on, going round at the end of the vocabulary.
inline int32_t allowed_token_from(Constraint &constraint, size_t start, size_t size) {
    while (!allows(constraint, static_cast<int32_t>(start % size))) {
        ++start;
    }
    return static_cast<int32_t>(start % size);
}

} // namespace backplane::test
