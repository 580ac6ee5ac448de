// Follows answers through a grammar's rules, and makes their masks.
#pragma once

#include <mutex>

#include "grammar.hpp"
#include "lexer.hpp"
#include "rules.hpp"
#include "token_table.hpp"

namespace backplane::grammar {

// All the grammars of one compiler have this in common.
struct SharedLexer {
    explicit SharedLexer(TokenTable table) : tokens(std::move(table)) {}

    const TokenTable tokens;
    const std::vector<std::string> pieces = tokens.text_pieces();
    const TokenTrie trie{pieces};
    size_t max_bytes = max_lexer_bytes; // A lexer that has grown beyond this is replaced.

    std::mutex mutex; // guards the lexer, and all that holds numbers of its expressions
    std::shared_ptr<Lexer> lexer = std::make_shared<Lexer>(trie);
    uint64_t generation = 0; // counts the lexers that were replaced
};

std::shared_ptr<const Grammar> make_grammar(std::unique_ptr<const Rules> rules,
                                            std::shared_ptr<SharedLexer> shared);

} // namespace backplane::grammar
