#include "vocabulary.hpp"

#include <stdexcept>

#include <fmt/core.h>

#include "markers.hpp"

namespace backplane {

Vocabulary::Vocabulary(const Metadata &metadata)
    : tokens_(metadata.get_strings("tokenizer.ggml.tokens")),
      types_(tokens_.size(), TokenType::normal) {
    constexpr std::string_view key = "tokenizer.ggml.token_type";
    if (const auto types = metadata.find_array<int32_t>(key)) {
        check_length(key, types->size());
        for (size_t id = 0; id < types->size(); ++id) {
            const int32_t type = (*types)[id];
            const bool is_known = type >= static_cast<int32_t>(TokenType::normal) &&
                                  type <= static_cast<int32_t>(TokenType::byte);
            types_[id] = is_known ? static_cast<TokenType>(type) : TokenType::unused;
        }
    }
    correct_types(metadata);
}

void Vocabulary::correct_types(const Metadata &metadata) {
    for (const KnownToken &known : known_tokens()) {
        if (const auto id = find(known.text); id && known.is_control) {
            types_[static_cast<size_t>(*id)] = TokenType::control;
        }
    }
    for (const FalseEnding &ending : false_endings()) {
        const auto id = find(ending.text, TokenType::control);
        if (id && ending.kind == FalseEnding::Kind::html_tag && find(ending.beside) &&
            special_id(metadata, "tokenizer.ggml.eos_token_id", *id) != id) {
            types_[static_cast<size_t>(*id)] = TokenType::user_defined;
        }
    }
    // Ollama's Gemma 4 has SentencePiece's tokens for bytes as normal ones.
    if (metadata.find<std::string>("tokenizer.ggml.model") != "gpt2") {
        for (size_t id = 0; id < types_.size(); ++id) {
            if (types_[id] == TokenType::normal && byte_of_token(tokens_[id])) {
                types_[id] = TokenType::byte;
            }
        }
    }
}

std::optional<int32_t> Vocabulary::special_id(const Metadata &metadata, std::string_view key,
                                              std::optional<uint32_t> fallback) const {
    const auto id = metadata.contains(key) ? metadata.find<uint32_t>(key) : fallback;
    return id && *id < tokens_.size() ? std::optional(static_cast<int32_t>(*id)) : std::nullopt;
}

void Vocabulary::check_length(std::string_view key, size_t length) const {
    if (length != tokens_.size()) {
        throw std::runtime_error(fmt::format("the model has {} tokens but {} entries in {}, so it "
                                             "is damaged; download or convert it again",
                                             tokens_.size(), length, key));
    }
}

} // namespace backplane
