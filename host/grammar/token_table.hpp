// What grammars know of a model's tokens.
#pragma once

#include "interval_set.hpp"
#include "token_trie.hpp"
#include "tokenizer.hpp"

namespace backplane::grammar {

class TokenTable {
public:
    TokenTable(const Tokenizer &tokenizer, std::span<const int32_t> end_tokens, size_t size);

    size_t size() const { return pieces_.size(); }
    const std::vector<int32_t> &end_tokens() const { return end_tokens_; }
    const TokenTrie &trie() const { return trie_; }

    // Is empty for markers and end tokens, which never count as text.
    std::string_view piece(int32_t token) const { return pieces_[token]; }

    // Returns the token that is spelled `name`, such as "<think>".
    std::optional<uint32_t> find(std::string_view name) const;

    // Returns all other tokens, except those that end a text or have no meaning.
    IntervalSet all_but(const IntervalSet &tokens) const;

private:
    Tokenizer tokenizer_;
    std::vector<int32_t> end_tokens_;
    std::vector<std::string> pieces_;
    TokenTrie trie_;
};

} // namespace backplane::grammar
