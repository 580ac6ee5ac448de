// Reads GBNF, the grammars of llama.cpp.
#include "definitions.hpp"

namespace backplane::grammar {
namespace {

class GbnfReader {
public:
    GbnfReader(std::string_view text, Workspace &workspace, Spelling &spelling)
        : in_(text, "the GBNF grammar"), workspace_(workspace), spelling_(spelling),
          definitions_(in_, workspace, spelling) {}

    Symbol read() {
        for (skip_space(); !in_.is_at_end(); skip_space()) {
            const size_t position = in_.position();
            const std::string_view name = take_name();
            if (name.empty()) {
                in_.fail("a rule must begin here, as in root ::= \"text\"");
            }
            skip_space();
            in_.expect("::=");
            definitions_.define(name, Definitions::Kind::rule, take_choice(), position);
        }
        return definitions_.translate("root");
    }

private:
    void skip_space() {
        in_.take_while([](char c) { return is_blank(c) || c == '\n'; });
        while (in_.peek() == '#') {
            in_.skip_line();
            in_.take_while([](char c) { return is_blank(c) || c == '\n'; });
        }
    }

    std::string_view take_name() {
        return in_.take_while(
            [](char c) { return is_letter(c) || is_digit(c) || c == '-' || c == '_'; });
    }

    // A rule goes on until the next one begins.
    bool is_at_next_rule() {
        const size_t start = in_.position();
        const bool has_name = !take_name().empty();
        skip_space();
        const bool is_rule = has_name && in_.take("::=");
        in_.go_to(start);
        return is_rule;
    }

    Expression take_choice() {
        const Nesting nesting(workspace_.depth);
        nesting.check();
        std::vector<Expression> options;
        do {
            std::vector<Expression> parts;
            for (skip_space(); !in_.is_at_end() && in_.peek() != '|' && in_.peek() != ')' &&
                               !is_at_next_rule();) {
                parts.push_back(take_quantifiers(take_atom()));
            }
            options.push_back(Expression::joined(Expression::Kind::sequence, std::move(parts)));
        } while (in_.take("|"));
        return Expression::joined(Expression::Kind::choice, std::move(options));
    }

    Expression take_quantifiers(Expression part) {
        for (skip_space(); const auto counts = in_.take_quantifier(); skip_space()) {
            part = Expression::around(Expression::Kind::repeat, std::move(part), *counts);
        }
        return part;
    }

    Expression take_atom() {
        workspace_.budget.spend(8);
        if (in_.take("(")) {
            Expression inside = take_choice();
            in_.expect(")");
            return inside;
        }
        if (in_.peek() == '"') {
            return Expression::of_text(spelling_.literal(in_.take_string()));
        }
        if (in_.take("[")) {
            return Expression::of_text(spelling_.one_of(take_class()));
        }
        if (in_.take(".")) {
            return Expression::of_text(spelling_.any_character());
        }
        if (in_.peek() == '<' || in_.rest().starts_with("!<")) {
            const bool is_negated = in_.take("!");
            const IntervalSet ids = take_tokens(in_, workspace_.tokens);
            return Expression::of_symbol(
                workspace_.rules.tokens(is_negated ? workspace_.tokens.all_but(ids) : ids));
        }
        const size_t position = in_.position();
        const std::string_view name = take_name();
        if (name.empty()) {
            in_.fail("a name, a \"string\", a [class] or a (group) must stand here");
        }
        return {.kind = Expression::Kind::name, .name = name, .position = position};
    }

    IntervalSet take_class() {
        const auto take_member = [&] {
            return in_.take("\\") ? in_.take_escape() : in_.take_character();
        };
        const bool is_negated = in_.take("^");
        std::vector<Interval> members;
        while (!in_.take("]")) {
            const uint32_t first = take_member();
            members.push_back({first, in_.peek(1) != ']' && in_.take("-") ? take_member() : first});
            if (members.back().last < first) {
                in_.fail("this range ends before it begins; swap its ends, or put the dash last");
            }
        }
        const IntervalSet set(members);
        return is_negated ? set.complement(last_code_point) : set;
    }

    Scanner in_;
    Workspace &workspace_;
    Spelling &spelling_;
    Definitions definitions_;
};

} // namespace

Symbol read_gbnf(std::string_view text, Workspace &workspace, Spelling &spelling) {
    return GbnfReader(text, workspace, spelling).read();
}

} // namespace backplane::grammar
