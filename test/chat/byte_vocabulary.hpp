// A vocabulary in which every text can be spelled, a byte at a time.
#pragma once

#include <fmt/core.h>

#include "metadata.hpp"
#include "token_spelling.hpp"

namespace backplane::test {

// Has a token for each byte, one for "ab", and `tags`, of the given type.
inline Metadata vocabulary(const std::vector<std::string> &tags = {"<|user|>", "<|end|>"},
                           TokenType tag_type = TokenType::control) {
    StringList tokens;
    std::vector<int32_t> types;
    const auto add = [&](std::string_view text, TokenType type) {
        tokens.push_back(text);
        types.push_back(static_cast<int32_t>(type));
    };
    add("<unk>", TokenType::unknown);
    add("<s>", TokenType::control);
    add("</s>", TokenType::control);
    add("ab", TokenType::normal);
    add(space_mark, TokenType::normal);
    for (const std::string &tag : tags) {
        add(tag, tag_type);
    }
    for (int byte = 0; byte < 256; ++byte) {
        add(fmt::format("<0x{:02X}>", byte), TokenType::byte);
    }
    Metadata metadata;
    metadata.set("tokenizer.ggml.model", "llama");
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.token_type", types);
    metadata.set("tokenizer.ggml.add_space_prefix", false);
    return metadata;
}

} // namespace backplane::test
