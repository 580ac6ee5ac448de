// Finds the tokens that a terminal's expression allows, and the places within tokens at which it
// may end. Neither depends on the grammar, so all the grammars of a model share one lexer.
#pragma once

#include <deque>

#include "regex.hpp"
#include "token_trie.hpp"

namespace backplane::grammar {

inline bool has_token(std::span<const uint32_t> mask, int32_t token) {
    return (mask[token / 32] >> (token % 32) & 1) != 0;
}

inline void set_token(std::span<uint32_t> mask, int32_t token) {
    mask[token / 32] |= 1U << (token % 32);
}

inline void clear_token(std::span<uint32_t> mask, int32_t token) {
    mask[token / 32] &= ~(1U << (token % 32));
}

class Lexer {
public:
    // Names a set of nodes of the trie, which are the places within tokens at which a terminal
    // begins.
    using Places = uint32_t;
    static constexpr Places nowhere = 0;
    static constexpr Places token_start = 1;

    // The tokens are those of `slice`, less `removed`, and those of `added`.
    struct Reach {
        Regex regex = nothing;
        Places from = nowhere;
        Places ends = nowhere;           // Here the terminal may end, with more of a token to come.
        std::span<const uint32_t> slice; // a mask, which other states may share; or empty
        std::span<const int32_t> removed;
        std::span<const int32_t> added;
    };

    explicit Lexer(const TokenTrie &trie);

    Budget &budget() { return budget_; }
    RegexPool &pool() { return pool_; }
    size_t memory_bytes() const;

    // Tells what an expression does with the rest of each token that goes through one of the
    // places.
    const Reach &reach(Regex regex, Places from) { return kept_reach(regex, from); }

    void add_tokens(const Reach &reach, std::span<uint32_t> mask);

private:
    struct Successor {
        Regex regex = nothing;
        size_t tokens = 0;     // those whose first byte leads there
        size_t all_tokens = 0; // those whose first byte leads anywhere
    };

    Reach &kept_reach(Regex regex, Places from);
    void make_own_slice(Reach &reach);
    Reach find_reach(Regex regex, Places from);
    Successor usual_successor(Regex regex);
    Regex find_similar(Regex regex);
    bool walk(TokenTrie::Node node, Regex regex);
    bool enter(TokenTrie::Node node, Edge edge);
    void compare(TokenTrie::Node node, Regex regex, Regex similar);
    bool act_alike(Regex a, Regex b, uint32_t bytes);
    Places intern_places(std::span<const TokenTrie::Node> nodes);

    const TokenTrie &trie_;
    Budget budget_{max_token_steps};
    RegexPool pool_{budget_};
    Arena arena_;
    std::deque<Reach> reaches_;
    InternTable reach_table_;
    std::vector<std::span<const TokenTrie::Node>> places_;
    InternTable places_table_;
    size_t depth_ = 0; // of find_reach()
    std::vector<int32_t> to_clear_;

    // A walk collects these.
    std::vector<int32_t> added_;
    std::vector<int32_t> removed_;
    std::vector<TokenTrie::Node> ends_;
    std::vector<TokenTrie::Node> removed_ends_;
};

} // namespace backplane::grammar
