// Reads Lark, with the extensions that docs/grammars.md lists.
#include "definitions.hpp"
#include "file_error.hpp"
#include "regex_parser.hpp"
#include "utf8.hpp"

namespace backplane::grammar {
namespace {

// The terminals of `%import common`.
constexpr std::pair<std::string_view, std::string_view> common_terminals[] = {
    {"CNAME", R"([A-Za-z_]\w*)"},
    {"CPP_COMMENT", R"(//.*)"},
    {"CR", R"(\r)"},
    {"C_COMMENT", R"(/\*([^*]|\*+[^*/])*\*+/)"},
    {"DECIMAL", R"(\d+\.\d*|\.\d+)"},
    {"DIGIT", R"(\d)"},
    {"ESCAPED_STRING", R"("([^"\\\n]|\\.)*")"},
    {"FLOAT", R"(\d+[eE][+-]?\d+|(\d+\.\d*|\.\d+)([eE][+-]?\d+)?)"},
    {"HEXDIGIT", R"([0-9A-Fa-f])"},
    {"INT", R"(\d+)"},
    {"LCASE_LETTER", R"([a-z])"},
    {"LETTER", R"([A-Za-z])"},
    {"LF", R"(\n)"},
    {"NEWLINE", R"((\r?\n)+)"},
    {"NUMBER", R"((\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?)"},
    {"SH_COMMENT", R"(#.*)"},
    {"SIGNED_FLOAT", R"([+-]?(\d+[eE][+-]?\d+|(\d+\.\d*|\.\d+)([eE][+-]?\d+)?))"},
    {"SIGNED_INT", R"([+-]?\d+)"},
    {"SIGNED_NUMBER", R"([+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?)"},
    {"SQL_COMMENT", R"(--.*)"},
    {"UCASE_LETTER", R"([A-Z])"},
    {"WORD", R"([A-Za-z]+)"},
    {"WS", R"([ \t\f\r\n]+)"},
    {"WS_INLINE", R"([ \t]+)"},
};

class LarkReader {
public:
    LarkReader(std::string_view text, Workspace &workspace, Spelling &spelling)
        : in_(text, "the Lark grammar"), workspace_(workspace), spelling_(spelling),
          definitions_(in_, workspace, spelling) {}

    Symbol read() {
        for (skip_lines(); !in_.is_at_end(); skip_lines()) {
            if (in_.take("%import")) {
                take_import();
            } else if (in_.take("%ignore")) {
                definitions_.ignore(take_choice());
            } else if (in_.take("%")) {
                in_.fail(fmt::format("the directive %{} is not supported; remove it",
                                     printable(take_name())));
            } else {
                take_definition();
            }
            if (!in_.is_at_end() && in_.peek() != '\n') {
                in_.fail("the line must end here");
            }
        }
        return definitions_.translate("start");
    }

private:
    // Within brackets a line end is space too.
    void skip_space() {
        do {
            in_.take_while(is_blank);
            if (in_.peek() == '#' || in_.rest().starts_with("//")) {
                in_.skip_line();
            }
        } while (in_.take("\\\n") || (brackets_ > 0 && in_.take("\n")));
    }

    void skip_lines() {
        const Nesting as_in_brackets(brackets_);
        skip_space();
    }

    bool take(std::string_view wanted) {
        skip_space();
        const bool is_next = in_.take(wanted);
        skip_space();
        return is_next;
    }

    void expect(std::string_view wanted) {
        skip_space();
        in_.expect(wanted);
    }

    std::string_view take_name() {
        skip_space();
        size_t length = 0;
        while (is_letter(in_.peek(length)) || in_.peek(length) == '_' ||
               (length > 0 && (is_digit(in_.peek(length)) ||
                               (in_.peek(length) == '-' && in_.peek(length + 1) != '>')))) {
            ++length;
        }
        if (length == 0) {
            in_.fail("a name, a \"string\", a /regular expression/ or a (group) must stand here");
        }
        const std::string_view name = in_.rest().substr(0, length);
        in_.expect(name);
        skip_space();
        return name;
    }

    void take_import() {
        if (take_name() != "common") {
            in_.fail("only the terminals of 'common' can be imported; define the others here");
        }
        const auto import_terminal = [&] {
            const size_t position = in_.position();
            const std::string_view name = take_name();
            const auto *found = std::ranges::find_if(
                common_terminals, [&](const auto &terminal) { return terminal.first == name; });
            if (found == std::end(common_terminals)) {
                in_.fail(fmt::format("'common' has no {}; define it here", quoted_excerpt(name)));
            }
            definitions_.define(take("->") ? take_name() : name, Definitions::Kind::terminal,
                                Expression::of_text(parse_regex(found->second, spelling_)),
                                position);
        };
        if (take(".")) {
            import_terminal();
            return;
        }
        expect("(");
        do {
            import_terminal();
        } while (take(","));
        expect(")");
        skip_space();
    }

    // The marks ? and !, priorities and aliases shape only the parse tree, and no text.
    void take_definition() {
        const size_t position = in_.position();
        in_.take_while([](char c) { return c == '?' || c == '!'; });
        const std::string_view name = take_name();
        const auto first_letter = std::ranges::find_if(name, is_letter);
        auto kind = first_letter != name.end() && *first_letter <= 'Z' ? Definitions::Kind::terminal
                                                                       : Definitions::Kind::rule;
        if (in_.peek() == '{') {
            in_.fail("templates are not supported; write a rule for each use");
        }
        if (take(".")) {
            in_.take_while([](char c) { return is_digit(c) || c == '-'; });
        }
        std::vector<Expression> parts(1);
        if (take("[")) {
            kind = Definitions::Kind::lazy;
            do {
                const std::string_view option = take_name();
                if (option == "suffix") {
                    expect("=");
                    parts.push_back(take_atom());
                } else if (option != "lazy") {
                    in_.fail(fmt::format("the option {} is not supported; those known are lazy and "
                                         "suffix",
                                         quoted_excerpt(option)));
                }
            } while (take(","));
            expect("]");
        }
        expect(":");
        parts[0] = take_choice();
        definitions_.define(
            name, kind, Expression::joined(Expression::Kind::sequence, std::move(parts)), position);
    }

    Expression take_choice() {
        std::vector<Expression> options;
        size_t line_end = 0;
        do {
            const size_t position = in_.position();
            std::vector<Expression> operands;
            do {
                operands.push_back(take_sequence());
            } while (take("&"));
            options.push_back(Expression::joined(Expression::Kind::both, std::move(operands)));
            if (options.back().kind == Expression::Kind::both) {
                options.back().position = position;
            }
            if (take("->")) {
                take_name();
            }
            line_end = in_.position();
            skip_lines();
        } while (in_.take("|"));
        in_.go_to(line_end);
        return Expression::joined(Expression::Kind::choice, std::move(options));
    }

    Expression take_sequence() {
        std::vector<Expression> parts;
        for (skip_space(); !in_.is_at_end() &&
                           std::string_view("\n|&)]-").find(in_.peek()) == std::string::npos;) {
            parts.push_back(take_quantifiers(take_atom()));
        }
        return Expression::joined(Expression::Kind::sequence, std::move(parts));
    }

    // Takes a quantifier, which may also be ~n or ~m..n.
    std::optional<Counts> take_counts() {
        skip_space();
        const size_t start = in_.position();
        const auto min = take("~") ? in_.take_number() : std::nullopt;
        if (!min) {
            in_.go_to(start);
            return in_.take_quantifier();
        }
        const auto max = take("..") ? in_.take_number() : min;
        if (!max || *max < *min) {
            in_.fail("the second count of this repetition must not be below the first");
        }
        return Counts{*min, *max};
    }

    Expression take_quantifiers(Expression part) {
        while (const auto counts = take_counts()) {
            part = Expression::around(Expression::Kind::repeat, std::move(part), *counts);
        }
        return part;
    }

    Expression take_atom() {
        workspace_.budget.spend(8);
        const Nesting nesting(workspace_.depth);
        nesting.check();
        skip_space();
        const size_t position = in_.position();
        if (in_.take("(")) {
            return take_group(")");
        }
        if (in_.take("[")) {
            return Expression::around(Expression::Kind::repeat, take_group("]"), {0, 1});
        }
        if (in_.take("~")) {
            Expression complement = Expression::around(Expression::Kind::complement, take_atom());
            complement.position = position;
            return complement;
        }
        if (in_.take("%")) {
            return take_embedded(spelling_);
        }
        switch (in_.peek()) {
        case '"':
            return Expression::of_text(take_string());
        case '/':
            return Expression::of_text(take_regex());
        case '<':
            return Expression::of_symbol(take_token_terminal());
        default:
            return {.kind = Expression::Kind::name, .name = take_name(), .position = position};
        }
    }

    Expression take_group(std::string_view closing) {
        const Nesting in_brackets(brackets_);
        Expression inside = take_choice();
        expect(closing);
        return inside;
    }

    Symbol take_token_terminal() {
        return workspace_.rules.tokens(take_tokens(in_, workspace_.tokens));
    }

    // Takes "text", "text"i or "a".."z".
    Regex take_string() {
        const std::string text = in_.take_string();
        if (in_.peek() == 'i' && !is_letter(in_.peek(1)) && in_.peek(1) != '_') {
            in_.take("i");
            return literal_in_any_case(text, spelling_);
        }
        if (!take("..")) {
            return spelling_.literal(text);
        }
        const auto only_character = [&](const std::string &bound) {
            if (bound.empty() || first_character(bound).length != bound.size()) {
                in_.fail("each end of a range must be one character");
            }
            return static_cast<uint32_t>(first_character(bound).code_point);
        };
        const Interval range = {only_character(text), only_character(in_.take_string())};
        if (range.first > range.last) {
            in_.fail("this range ends before it begins; swap its ends");
        }
        return spelling_.one_of({range});
    }

    Regex take_regex() {
        in_.expect("/");
        const std::string_view rest = in_.rest();
        while (!in_.take("/")) {
            in_.take("\\");
            in_.take_character();
        }
        const std::string_view source = rest.substr(0, rest.size() - in_.rest().size() - 1);
        const std::string_view flags = in_.take_while(is_letter);
        if (flags.find_first_not_of("isu") != std::string::npos) {
            in_.fail(fmt::format("the flags {} are not supported; those known are i and s",
                                 quoted_excerpt(flags)));
        }
        return parse_regex(source, spelling_,
                           {.ignores_case = flags.find('i') != std::string::npos,
                            .dot_matches_all = flags.find('s') != std::string::npos});
    }

    // Returns the text of a JSON object, or of true or false.
    std::string_view take_schema() {
        skip_lines();
        const std::string_view rest = in_.rest();
        in_.take_while(is_letter);
        for (size_t open = 0; open > 0 || in_.rest().size() == rest.size();) {
            const uint32_t character = in_.take_character();
            open += (character == '{') - (character == '}' && open > 0);
            while (character == '"' && !in_.take("\"")) {
                in_.take("\\");
                in_.take_character();
            }
        }
        return rest.substr(0, rest.size() - in_.rest().size());
    }

    Expression take_embedded(Spelling &spelling) {
        const std::string_view kind = take_name();
        const bool is_plain = &spelling == &workspace_.plain;
        if (kind == "escaped" && is_plain) {
            expect("%");
            return take_embedded(workspace_.escaped);
        }
        if (kind == "json" && is_plain) {
            const auto quote =
                in_.peek() == '<' ? std::optional(take_token_terminal()) : std::nullopt;
            return Expression::of_symbol(read_json_schema(take_schema(), workspace_, quote));
        }
        if (kind == "string") {
            return Expression::of_text(read_schema_strings(take_schema(), spelling));
        }
        if (kind == "regex") {
            return Expression::of_text(parse_regex(in_.take_string(), spelling));
        }
        if (kind == "lark" || kind == "gbnf") {
            const auto read_grammar = kind == "lark" ? read_lark : read_gbnf;
            return Expression::of_symbol(read_grammar(in_.take_string(), workspace_, spelling));
        }
        in_.fail(fmt::format("%{} is not supported here; write it as rules", printable(kind)));
    }

    Scanner in_;
    Workspace &workspace_;
    Spelling &spelling_;
    Definitions definitions_;
    size_t brackets_ = 0;
};

} // namespace

Symbol read_lark(std::string_view text, Workspace &workspace, Spelling &spelling) {
    workspace.budget.spend(text.size());
    return LarkReader(text, workspace, spelling).read();
}

} // namespace backplane::grammar
