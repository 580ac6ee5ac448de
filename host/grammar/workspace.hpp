// What the compilation of one grammar works with, and the reader of each language.
#pragma once

#include "rules.hpp"
#include "spelling.hpp"
#include "token_table.hpp"

namespace backplane::grammar {

struct Workspace {
    explicit Workspace(const TokenTable &table) : tokens(table) {}

    const TokenTable &tokens;
    Budget budget{max_compile_steps};
    RegexPool pool{budget};
    RuleBuilder rules{pool, budget};
    Spelling plain{pool, budget, Spelling::Form::plain};
    Spelling escaped{pool, budget, Spelling::Form::escaped};
    size_t depth = 0; // of brackets, also through embedded grammars
};

// Each of these adds rules, returns their start, and throws std::invalid_argument.
Symbol read_gbnf(std::string_view text, Workspace &workspace, Spelling &spelling);
Symbol read_lark(std::string_view text, Workspace &workspace, Spelling &spelling);

// With a `quote`, values are written as Gemma 4 writes the arguments of tools: a string stands
// unescaped between two such terminals, keys are bare, there is no white space, and null may be
// None.
Symbol read_json_schema(std::string_view text, Workspace &workspace,
                        std::optional<Symbol> quote = {});

// Returns an expression for the contents of the strings that a schema allows.
Regex read_schema_strings(std::string_view text, Spelling &spelling);

} // namespace backplane::grammar
