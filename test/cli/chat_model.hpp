#pragma once

#include "tiny_model.hpp"

namespace backplane::test {

// A turn reads "u abc ", with the first letter of the role.
constexpr const char *tiny_chat_template =
    "{% for message in messages %}{{ message.role[0] }} {{ message.content }} {% endfor %}a ";

// The tiny model with a chat template. Its tokens are the space, the letters of "abcsu" and pairs
// of them, so it seldom cuts a text as the tokenizer does. It has no BOS, and no token ends a text.
inline Model chat_model(uint32_t context = 256) {
    constexpr std::string_view letters = "abcsu";
    Model model = tiny_model(context);
    const size_t token_count = model.metadata.get_strings("tokenizer.ggml.tokens").size();
    StringList tokens;
    tokens.push_back("\u2581");
    for (const char &letter : letters) {
        tokens.push_back({&letter, 1});
    }
    for (size_t pair = 0; tokens.size() < token_count; ++pair) {
        tokens.push_back(
            std::string{letters[pair / letters.size()], letters[pair % letters.size()]});
    }
    model.metadata.set("tokenizer.ggml.tokens", std::move(tokens));
    model.metadata.set("tokenizer.ggml.bos_token_id", UINT32_MAX);
    model.metadata.set("tokenizer.chat_template", tiny_chat_template);
    return model;
}

} // namespace backplane::test
