// Reads expressions, with Jinja's order of operations. The parser of statements builds on it.
#pragma once

#include <initializer_list>
#include <string_view>

#include "lexer.hpp"
#include "syntax.hpp"

namespace backplane::jinja {

// Its errors have no line: they lie at next().
class ExpressionParser {
public:
    explicit ExpressionParser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

    const Token &next() const { return tokens_[position_]; }

protected:
    using Words = std::initializer_list<std::string_view>;

    const Token &take();
    bool sees(std::string_view word, size_t ahead = 0) const;
    bool sees_any(Words words, size_t ahead = 0) const;
    bool accept(std::string_view word);
    void expect(std::string_view word);
    std::string expect_name();
    [[noreturn]] void refuse(std::string_view wanted) const;

    Expression constant(Value value) const;
    Expression parse_expression();
    // Expressions with commas between them make a tuple. After `for` and `if`, none is a choice.
    Expression parse_tuple(bool allows_choice = true);
    Expression parse_filter(Expression subject);

    uint32_t depth_ = 0;

private:
    using Type = Expression::Type;

    template <class... Operands>
    Expression node(Type type, std::string name, Operands... operands) const;

    Expression parse_disjunction();
    Expression parse_conjunction();
    Expression parse_negation();
    Expression parse_comparison();
    Expression parse_arithmetic(size_t level);
    Expression parse_signed();
    Expression parse_filters_and_tests(Expression subject);
    Expression parse_test(Expression subject);
    Expression parse_suffixes(Expression object);
    Expression parse_subscript(Expression object);
    void parse_arguments(Expression &call);
    Expression parse_primary();
    Expression parse_number();
    Expression parse_collection(Type type, std::string_view closing);

    std::vector<Token> tokens_;
    size_t position_ = 0;
};

} // namespace backplane::jinja
