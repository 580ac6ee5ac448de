// What grammars know of a model's tokens.
#pragma once

#include "interval_set.hpp"
#include "tokenizer.hpp"

namespace backplane::grammar {

class TokenTable {
public:
    TokenTable(const Tokenizer &tokenizer, std::span<const int32_t> end_tokens, size_t size);

    size_t size() const { return size_; }
    const std::vector<int32_t> &end_tokens() const { return end_tokens_; }

    // Returns the bytes of each token. Markers and end tokens never count as text, and have none.
    std::vector<std::string> text_pieces() const;

    // Returns the token that is spelled `name`, such as "<think>".
    std::optional<uint32_t> find(std::string_view name) const;

    // Returns all other tokens, except those that end a text or have no meaning.
    IntervalSet all_but(const IntervalSet &tokens) const;

private:
    Tokenizer tokenizer_;
    std::vector<int32_t> end_tokens_;
    size_t size_;
};

} // namespace backplane::grammar
