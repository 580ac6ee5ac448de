// A context-free grammar whose terminals are regular expressions or sets of tokens. Every kind of
// source compiles to one.
#pragma once

#include <map>
#include <memory>
#include <unordered_map>

#include "interval_set.hpp"
#include "regex.hpp"

namespace backplane::grammar {

using Symbol = uint32_t;

struct Rules {
    enum class Kind : uint8_t { rule, text, tokens };

    struct Definition {
        Kind kind = Kind::rule;
        bool matches_empty = false;
        uint32_t value = 0; // a Regex, or an index into `token_sets` or `alternatives`
        uint32_t count = 0; // of a rule's alternatives
    };

    // In `bodies`, each alternative ends with its rule's symbol and this bit.
    static constexpr uint32_t end_mark = 1U << 31;

    size_t memory_bytes() const;

    std::vector<Definition> symbols;
    std::vector<uint32_t> alternatives; // Each is a position in `bodies`, and matches some text.
    std::vector<uint32_t> bodies;
    std::vector<IntervalSet> token_sets;
    Symbol top = 0; // It has one alternative, and occurs in none.

    Budget budget{max_compile_steps};
    RegexPool pool{budget};
};

class RuleBuilder {
public:
    RuleBuilder(RegexPool &pool, Budget &budget) : pool_(pool), budget_(budget) {}

    Symbol text(Regex regex);
    Symbol tokens(const IntervalSet &ids);

    // Returns a new rule, which matches nothing until it gets an alternative.
    Symbol rule() { return add_symbol({}); }
    void add(Symbol rule, std::span<const Symbol> alternative);
    void add(Symbol rule, std::initializer_list<Symbol> parts) { add(rule, std::span(parts)); }

    Symbol sequence(std::initializer_list<Symbol> parts);
    Symbol repeat(Symbol part, uint32_t min, uint32_t max);

    // Leaves out the alternatives that match nothing. Returns null if `start` matches nothing.
    std::unique_ptr<const Rules> finish(Symbol start);

private:
    struct Alternative {
        Symbol rule;
        uint32_t first; // in `parts_`
        uint32_t count;
    };

    Symbol add_symbol(Rules::Definition definition);
    Symbol exactly(Symbol part, uint32_t count);
    Symbol at_most(Symbol part, uint32_t count);
    std::span<const Symbol> parts_of(const Alternative &alternative) const;
    void spread(std::vector<bool> &holds) const;

    RegexPool &pool_;
    Budget &budget_;
    std::vector<Rules::Definition> symbols_;
    std::vector<Alternative> alternatives_;
    std::vector<Symbol> parts_;
    std::vector<IntervalSet> token_sets_;
    std::unordered_map<Regex, Symbol> known_texts_;
    std::map<IntervalSet, Symbol> known_tokens_;
};

} // namespace backplane::grammar
