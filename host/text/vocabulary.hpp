// A model's tokens: their spellings as stored, and their types.
#pragma once

#include "metadata.hpp"
#include "string_index.hpp"
#include "token_spelling.hpp"

namespace backplane {

// The types are the file's, but for those that markers.hpp and the spelling of bytes correct.
class Vocabulary {
public:
    explicit Vocabulary(const Metadata &metadata);

    int32_t size() const { return static_cast<int32_t>(tokens_.size()); }
    bool contains(int32_t id) const { return id >= 0 && id < size(); }
    std::string_view text(int32_t id) const { return tokens_[static_cast<size_t>(id)]; }
    TokenType type(int32_t id) const { return types_[static_cast<size_t>(id)]; }

    std::optional<int32_t> find(std::string_view text) const { return tokens_.find(text); }
    std::optional<int32_t> find(std::string_view text, TokenType wanted) const {
        const auto id = find(text);
        return id && type(*id) == wanted ? id : std::nullopt;
    }

    // The id that a key such as tokenizer.ggml.bos_token_id gives. One beyond the vocabulary is
    // how files say "none".
    std::optional<int32_t> special_id(const Metadata &metadata, std::string_view key,
                                      std::optional<uint32_t> fallback = {}) const;

    // Throws unless an array that runs parallel to the tokens is as long as they are.
    void check_length(std::string_view key, size_t length) const;

private:
    void correct_types(const Metadata &metadata);

    StringIndex tokens_;
    std::vector<TokenType> types_;
};

} // namespace backplane
