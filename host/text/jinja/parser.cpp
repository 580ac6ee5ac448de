#include "parser.hpp"

#include <utility>

#include "budget.hpp"
#include "error.hpp"
#include "expression_parser.hpp"

namespace backplane::jinja {
namespace {

class Parser : public ExpressionParser {
public:
    using ExpressionParser::ExpressionParser;

    // Reads up to the word of a closing tag, or with no such words to the end.
    Block parse_block(Words closings) {
        const Descent descent(depth_);
        Block block;
        while (next().type != Token::Type::end) {
            if (sees("{%") && sees_any(closings, 1)) {
                take();
                return block;
            }
            block.push_back(parse_statement());
        }
        if (closings.size() > 0) {
            refuse(fmt::format("'{}'", *closings.begin()));
        }
        return block;
    }

private:
    using Type = Statement::Type;

    Statement parse_statement() {
        Statement statement{.line = next().line};
        if (accept("{%")) {
            parse_tag(statement);
            expect("%}");
        } else if (accept("{{")) {
            statement.expressions.push_back(parse_tuple());
            expect("}}");
        } else {
            statement.expressions.push_back(constant(Text(take().text)));
        }
        return statement;
    }

    void parse_tag(Statement &statement) {
        if (accept("if")) {
            parse_branch(statement);
        } else if (accept("for")) {
            parse_loop(statement);
        } else if (accept("set")) {
            parse_assignment(statement);
        } else if (accept("macro")) {
            parse_macro(statement);
        } else if (accept("filter")) {
            parse_capture(statement, parse_filter(captured()), "endfilter");
        } else if (accept("generation")) { // with which transformers marks text to train on
            parse_capture(statement, captured(), "endgeneration");
        } else if (is_in_loop_ && sees_any({"break", "continue"})) {
            statement.type = take().text == "break" ? Type::leave : Type::skip;
        } else {
            throw Error("the tag '{}' is out of place or not supported", expect_name());
        }
    }

    Block parse_body(Words closings, bool is_in_loop) {
        accept(":");
        expect("%}");
        const bool was_in_loop = std::exchange(is_in_loop_, is_in_loop);
        Block body = parse_block(closings);
        is_in_loop_ = was_in_loop;
        return body;
    }

    void parse_branch(Statement &statement) {
        statement.type = Type::branch;
        do {
            statement.expressions.push_back(parse_tuple());
            statement.bodies.push_back(parse_body({"endif", "elif", "else"}, is_in_loop_));
        } while (accept("elif"));
        if (accept("else")) {
            statement.expressions.push_back(constant(true));
            statement.bodies.push_back(parse_body({"endif"}, is_in_loop_));
        }
        expect("endif");
    }

    void parse_loop(Statement &statement) {
        statement.type = Type::loop;
        statement.names = parse_targets();
        expect("in");
        statement.expressions.push_back(parse_tuple(false));
        if (accept("if")) {
            statement.expressions.push_back(parse_expression());
        }
        statement.bodies.push_back(parse_body({"endfor", "else"}, true));
        statement.bodies.push_back(accept("else") ? parse_body({"endfor"}, is_in_loop_) : Block());
        expect("endfor");
    }

    std::vector<std::string> parse_targets() {
        const bool has_parentheses = accept("(");
        std::vector<std::string> names;
        do {
            names.push_back(expect_name());
        } while (accept(","));
        if (has_parentheses) {
            expect(")");
        }
        return names;
    }

    void parse_assignment(Statement &statement) {
        statement.type = Type::assign;
        statement.names = parse_targets();
        if (statement.names.size() == 1 && accept(".")) {
            statement.type = Type::assign_in;
            statement.names.push_back(expect_name());
        }
        if (accept("=")) {
            statement.expressions.push_back(parse_tuple());
        } else {
            parse_capture(statement, captured(), "endset");
        }
    }

    Expression captured() const {
        return {.type = Expression::Type::captured, .line = next().line};
    }

    void parse_capture(Statement &statement, Expression result, std::string_view closing) {
        while (accept("|")) {
            result = parse_filter(std::move(result));
        }
        statement.expressions.push_back(std::move(result));
        statement.bodies.push_back(parse_body({closing}, false));
        expect(closing);
    }

    void parse_macro(Statement &statement) {
        statement.type = Type::macro;
        statement.names.push_back(expect_name());
        expect("(");
        while (!accept(")")) {
            if (statement.names.size() > 1) {
                expect(",");
            }
            statement.names.push_back(expect_name());
            statement.expressions.push_back(accept("=") ? parse_expression() : constant({}));
        }
        statement.bodies.push_back(parse_body({"endmacro"}, false));
        expect("endmacro");
    }

    bool is_in_loop_ = false;
};

} // namespace

Block parse(std::string_view source) {
    if (source.size() > max_source_bytes) {
        throw Error("the template exceeds the limit of {} MiB", max_source_bytes >> 20);
    }
    Parser parser(lex(source));
    try {
        return parser.parse_block({});
    } catch (const Error &error) {
        throw error.at(parser.next().line);
    }
}

} // namespace backplane::jinja
