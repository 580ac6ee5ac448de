// The rules of a GBNF or Lark grammar as they were written, and their translation.
#pragma once

#include <map>

#include "scanner.hpp"
#include "workspace.hpp"

namespace backplane::grammar {

struct Expression {
    enum class Kind { text, symbol, name, sequence, choice, repeat, both, complement };

    static Expression of_text(Regex regex) { return {Kind::text, regex}; }
    static Expression of_symbol(Symbol symbol) { return {Kind::symbol, symbol}; }

    // A single part stands for itself.
    static Expression joined(Kind kind, std::vector<Expression> parts);
    static Expression around(Kind kind, Expression part, Counts counts = {});

    Kind kind = Kind::sequence;
    uint32_t value = 0; // a Regex or a Symbol
    std::string_view name;
    size_t position = 0; // of a name in the source
    Counts counts;
    std::vector<Expression> parts;
    size_t depth = 0; // of repetitions and complements, which nest without brackets
};

class Definitions {
public:
    enum class Kind {
        rule,
        terminal, // It must be regular, and nothing is ignored within it.
        lazy,     // a terminal that ends as soon as it can
    };

    Definitions(Scanner &source, Workspace &workspace, Spelling &spelling)
        : source_(source), workspace_(workspace), spelling_(spelling) {}

    void define(std::string_view name, Kind kind, Expression body, size_t position);

    // Lets text that matches the expression stand before and after every terminal.
    void ignore(Expression expression) { ignored_.parts.push_back(std::move(expression)); }

    Symbol translate(std::string_view start);

private:
    struct Definition {
        Kind kind;
        Expression body;
        size_t position;
        bool is_examined = false;
        std::optional<Regex> regex;
        std::optional<Symbol> symbol;
    };

    Definition &find(const Expression &name);
    std::optional<Regex> regex_of(Definition &definition);
    std::optional<Regex> regex_of(const Expression &expression, bool is_in_terminal);
    Symbol symbol_of(const Expression &expression);
    void add_alternatives(Symbol rule, const Expression &expression);

    Scanner &source_;
    Workspace &workspace_;
    Spelling &spelling_;
    std::map<std::string_view, Definition> definitions_;
    Expression ignored_ = {Expression::Kind::choice};
    Regex gap_ = empty_text; // any amount of ignored text
    std::vector<const Definition *> untranslated_;
    size_t depth_ = 0;
};

// Takes <name>, <[id]>, <[1-5,9]>, <[^id]> or <[*]>.
IntervalSet take_tokens(Scanner &in, const TokenTable &table);

} // namespace backplane::grammar
