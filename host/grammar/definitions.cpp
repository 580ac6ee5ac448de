#include "definitions.hpp"

#include <utility>

#include "file_error.hpp"
#include "markers.hpp"

namespace backplane::grammar {

Expression Expression::joined(Kind kind, std::vector<Expression> parts) {
    if (parts.size() == 1) {
        return std::move(parts[0]);
    }
    size_t depth = 0;
    for (const Expression &part : parts) {
        depth = std::max(depth, part.depth);
    }
    return {.kind = kind, .parts = std::move(parts), .depth = depth};
}

Expression Expression::around(Kind kind, Expression part, Counts counts) {
    check_nesting(part.depth + 1);
    Expression result = {.kind = kind, .counts = counts, .depth = part.depth + 1};
    result.parts.push_back(std::move(part));
    return result;
}

void Definitions::define(std::string_view name, Kind kind, Expression body, size_t position) {
    if (!definitions_.try_emplace(name, Definition{kind, std::move(body), position}).second) {
        source_.go_to(position);
        source_.fail(
            fmt::format("{} is defined twice; join the two with '|'", quoted_excerpt(name)));
    }
}

Definitions::Definition &Definitions::find(const Expression &name) {
    const auto found = definitions_.find(name.name);
    if (found == definitions_.end()) {
        source_.go_to(name.position);
        source_.fail(
            fmt::format("{} is not defined; add a rule of that name", quoted_excerpt(name.name)));
    }
    return found->second;
}

// A definition that reaches itself finds that it has no regex yet, and so gets none.
std::optional<Regex> Definitions::regex_of(Definition &definition) {
    if (!std::exchange(definition.is_examined, true)) {
        definition.regex = regex_of(definition.body, definition.kind != Kind::rule);
        if (definition.regex && definition.kind == Kind::lazy) {
            definition.regex = workspace_.pool.shortest(*definition.regex);
        }
    }
    if (!definition.regex && definition.kind != Kind::rule) {
        source_.go_to(definition.position);
        source_.fail(fmt::format("a terminal or a lazy rule must be a regular expression, with no "
                                 "recursion, rules or tokens, and at most {} levels; make it a "
                                 "plain rule, with a name in lower case",
                                 max_nesting));
    }
    return definition.regex;
}

// Returns nothing unless the expression is regular.
std::optional<Regex> Definitions::regex_of(const Expression &expression, bool is_in_terminal) {
    RegexPool &pool = workspace_.pool;
    workspace_.budget.spend(1);
    const Nesting nesting(depth_);
    const Regex gap = is_in_terminal ? empty_text : gap_;
    if (expression.kind == Expression::Kind::text) {
        return pool.concat(gap, expression.value);
    }
    if (expression.kind == Expression::Kind::symbol) {
        return std::nullopt;
    }
    if (expression.kind == Expression::Kind::name) {
        Definition &definition = find(expression);
        if (nesting.is_too_deep() || (definition.kind == Kind::rule && is_in_terminal)) {
            return std::nullopt;
        }
        const auto regex = regex_of(definition);
        return regex && definition.kind != Kind::rule ? pool.concat(gap, *regex) : regex;
    }

    const bool is_filter = expression.kind == Expression::Kind::both ||
                           expression.kind == Expression::Kind::complement;
    std::vector<Regex> parts;
    for (const Expression &part : expression.parts) {
        const auto regex = regex_of(part, is_in_terminal || is_filter);
        if (!regex) {
            return std::nullopt;
        }
        parts.push_back(*regex);
    }
    switch (expression.kind) {
    case Expression::Kind::sequence:
        return pool.sequence(parts);
    case Expression::Kind::choice:
        return pool.choice(parts);
    case Expression::Kind::repeat:
        return pool.repeat(parts[0], expression.counts.min, expression.counts.max);
    case Expression::Kind::complement:
        return pool.concat(gap, pool.minus(spelling_.any_text(), parts[0]));
    default:
        for (const Regex part : std::span(parts).subspan(1)) {
            parts[0] = pool.both(parts[0], part);
        }
        return pool.concat(gap, parts[0]);
    }
}

// What is regular becomes a terminal, which the lexer handles without the parser. A sequence stays
// a rule, since its parts recur elsewhere and their masks are then shared.
Symbol Definitions::symbol_of(const Expression &expression) {
    RuleBuilder &rules = workspace_.rules;
    if (expression.kind == Expression::Kind::symbol) {
        return gap_ == empty_text ? expression.value
                                  : rules.sequence({rules.text(gap_), expression.value});
    }
    if (expression.kind == Expression::Kind::name && find(expression).kind == Kind::rule) {
        Definition &definition = find(expression);
        if (!definition.symbol) {
            definition.symbol = rules.rule();
            untranslated_.push_back(&definition);
        }
        return *definition.symbol;
    }
    if (expression.kind != Expression::Kind::sequence) {
        if (const auto regex = regex_of(expression, false)) {
            return rules.text(*regex);
        }
    }
    if (expression.kind == Expression::Kind::repeat) {
        return rules.repeat(symbol_of(expression.parts[0]), expression.counts.min,
                            expression.counts.max);
    }
    if (expression.kind != Expression::Kind::sequence &&
        expression.kind != Expression::Kind::choice) {
        source_.go_to(expression.position);
        source_.fail("'&' and '~' take only terminals, strings and regular expressions");
    }
    const Symbol rule = rules.rule();
    add_alternatives(rule, expression);
    return rule;
}

void Definitions::add_alternatives(Symbol rule, const Expression &expression) {
    if (expression.kind == Expression::Kind::sequence) {
        std::vector<Symbol> parts;
        for (const Expression &part : expression.parts) {
            parts.push_back(symbol_of(part));
        }
        workspace_.rules.add(rule, parts);
    } else if (expression.kind == Expression::Kind::choice && !regex_of(expression, false)) {
        for (const Expression &option : expression.parts) {
            add_alternatives(rule, option);
        }
    } else {
        workspace_.rules.add(rule, {symbol_of(expression)});
    }
}

Symbol Definitions::translate(std::string_view start) {
    const auto ignored = regex_of(ignored_, true);
    if (!ignored) {
        source_.fail("%ignore takes only terminals, strings and regular expressions");
    }
    gap_ = workspace_.pool.repeat(*ignored, 0);
    const Symbol first = symbol_of({.kind = Expression::Kind::name, .name = start});
    while (!untranslated_.empty()) {
        const Definition *definition = untranslated_.back();
        untranslated_.pop_back();
        add_alternatives(*definition->symbol, definition->body);
    }
    return gap_ == empty_text ? first
                              : workspace_.rules.sequence({first, workspace_.rules.text(gap_)});
}

IntervalSet take_tokens(Scanner &in, const TokenTable &table) {
    if (!in.take("<[")) {
        const std::string_view name = in.rest().substr(0, in.rest().find('>') + 1);
        const auto token = name.size() <= max_tag_bytes ? table.find(name) : std::nullopt;
        if (!token) {
            in.fail(fmt::format("the model has no token {}; put text in double quotes",
                                quoted_excerpt(name.empty() ? in.rest() : name)));
        }
        in.expect(name);
        return {{*token, *token}};
    }
    if (in.take("*]>")) {
        return table.all_but({});
    }
    const auto take_id = [&] {
        const auto id = in.take_number();
        if (!id || *id >= table.size()) {
            in.fail(fmt::format("a token id below {} must stand here", table.size()));
        }
        return *id;
    };
    const bool is_negated = in.take("^");
    std::vector<Interval> ids;
    do {
        const uint32_t first = take_id();
        ids.push_back({first, in.take("-") ? take_id() : first});
        if (ids.back().last < first) {
            in.fail("this range ends before it begins; swap its ends");
        }
    } while (in.take(","));
    in.expect("]>");
    return is_negated ? table.all_but(IntervalSet(ids)) : IntervalSet(ids);
}

} // namespace backplane::grammar
