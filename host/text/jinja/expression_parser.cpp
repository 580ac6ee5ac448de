#include "expression_parser.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include "budget.hpp"
#include "error.hpp"
#include "file_error.hpp"

namespace backplane::jinja {
namespace {

// A chain such as a + b + c grows deep without any recursion of the parser.
void add_operand(Expression &parent, Expression operand) {
    parent.depth = std::max(parent.depth, operand.depth + 1);
    check_nesting(parent.depth);
    parent.operands.push_back(std::move(operand));
}

template <class Number>
Number number_from(const std::string &digits) {
    Number number = 0;
    if (std::from_chars(digits.data(), digits.data() + digits.size(), number).ec != std::errc()) {
        throw Error("the number {} does not fit in 64 bits", printable(digits));
    }
    return number;
}

} // namespace

const Token &ExpressionParser::take() {
    return tokens_[next().type == Token::Type::end ? position_ : position_++];
}

bool ExpressionParser::sees(std::string_view word, size_t ahead) const {
    const Token &token = tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
    return token.type == Token::Type::word && token.text == word;
}

bool ExpressionParser::sees_any(Words words, size_t ahead) const {
    return std::ranges::any_of(words, [&](std::string_view word) { return sees(word, ahead); });
}

bool ExpressionParser::accept(std::string_view word) {
    const bool is_there = sees(word);
    position_ += is_there ? 1 : 0;
    return is_there;
}

void ExpressionParser::expect(std::string_view word) {
    if (!accept(word)) {
        refuse(quoted_excerpt(word));
    }
}

std::string ExpressionParser::expect_name() {
    if (next().type != Token::Type::word || !is_name(next().text)) {
        refuse("a name");
    }
    return take().text;
}

void ExpressionParser::refuse(std::string_view wanted) const {
    throw Error("expected {}, but found {}", wanted,
                next().type == Token::Type::end ? "the end of the template"
                                                : quoted_excerpt(next().text));
}

template <class... Operands>
Expression ExpressionParser::node(Type type, std::string name, Operands... operands) const {
    Expression result{.type = type, .line = tokens_[position_ - 1].line, .name = std::move(name)};
    (add_operand(result, std::move(operands)), ...);
    return result;
}

Expression ExpressionParser::constant(Value value) const {
    return {.line = tokens_[position_ - 1].line, .value = std::move(value)};
}

Expression ExpressionParser::parse_tuple(bool allows_choice) {
    const auto parse_element = [&] {
        return allows_choice ? parse_expression() : parse_disjunction();
    };
    Expression first = parse_element();
    if (!sees(",")) {
        return first;
    }
    Expression tuple = node(Type::tuple, "", std::move(first));
    while (accept(",") && !sees_any({")", "}}", "%}"})) {
        add_operand(tuple, parse_element());
    }
    return tuple;
}

Expression ExpressionParser::parse_expression() {
    const Descent descent(depth_);
    Expression result = parse_disjunction();
    while (accept("if")) {
        result = node(Type::choice, "", std::move(result), parse_disjunction());
        add_operand(result, accept("else") ? parse_expression() : constant({}));
    }
    return result;
}

Expression ExpressionParser::parse_disjunction() {
    Expression result = parse_conjunction();
    while (accept("or")) {
        result = node(Type::disjunction, "", std::move(result), parse_conjunction());
    }
    return result;
}

Expression ExpressionParser::parse_conjunction() {
    Expression result = parse_negation();
    while (accept("and")) {
        result = node(Type::conjunction, "", std::move(result), parse_negation());
    }
    return result;
}

Expression ExpressionParser::parse_negation() {
    if (!accept("not")) {
        return parse_comparison();
    }
    const Descent descent(depth_);
    return node(Type::negation, "", parse_negation());
}

Expression ExpressionParser::parse_comparison() {
    const auto sees_sign = [&] {
        return sees_any({"==", "!=", "<", "<=", ">", ">=", "in"}) || (sees("not") && sees("in", 1));
    };
    Expression first = parse_arithmetic(0);
    if (!sees_sign()) {
        return first;
    }
    Expression chain = node(Type::comparison, "", std::move(first));
    while (sees_sign()) {
        chain.labels.emplace_back(accept("not") ? "not " : "").append(take().text);
        add_operand(chain, parse_arithmetic(0));
    }
    return chain;
}

Expression ExpressionParser::parse_arithmetic(size_t level) {
    static const std::array<std::vector<std::string_view>, 4> weakest_first = {
        {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}}};
    if (level == weakest_first.size()) {
        return parse_filters_and_tests(parse_signed());
    }
    Expression result = parse_arithmetic(level + 1);
    while (std::ranges::any_of(weakest_first[level], [&](auto sign) { return sees(sign); })) {
        result = node(Type::arithmetic, take().text, std::move(result));
        add_operand(result, parse_arithmetic(level + 1));
    }
    return result;
}

Expression ExpressionParser::parse_signed() {
    if (!sees_any({"-", "+"})) {
        return parse_suffixes(parse_primary());
    }
    const Descent descent(depth_);
    const std::string &sign = take().text;
    return node(Type::arithmetic, sign, constant(0), parse_signed());
}

Expression ExpressionParser::parse_filters_and_tests(Expression subject) {
    while (sees_any({"|", "is"})) {
        subject =
            take().text == "|" ? parse_filter(std::move(subject)) : parse_test(std::move(subject));
    }
    return subject;
}

Expression ExpressionParser::parse_filter(Expression subject) {
    Expression filter = node(Type::filter, expect_name(), std::move(subject));
    if (accept("(")) {
        parse_arguments(filter);
    }
    return filter;
}

Expression ExpressionParser::parse_test(Expression subject) {
    const bool is_negated = accept("not");
    Expression test = node(Type::test, expect_name(), std::move(subject));
    // One argument needs no parentheses: x is divisibleby 3
    const bool has_bare_argument =
        next().type == Token::Type::word
            ? sees_any({"[", "{"}) || (is_name(next().text) && !sees_any({"else", "or", "and"}))
            : next().type != Token::Type::end;
    if (accept("(")) {
        parse_arguments(test);
    } else if (has_bare_argument) {
        add_operand(test, parse_suffixes(parse_primary()));
    }
    return is_negated ? node(Type::negation, "", std::move(test)) : std::move(test);
}

Expression ExpressionParser::parse_suffixes(Expression object) {
    while (true) {
        if (accept("(")) {
            object = node(Type::call, "", std::move(object));
            parse_arguments(object);
        } else if (accept("[")) {
            object = parse_subscript(std::move(object));
            expect("]");
        } else if (!accept(".")) {
            return object;
        } else if (next().type == Token::Type::number) {
            object = node(Type::item, "", std::move(object), parse_number());
        } else {
            object = node(Type::attribute, expect_name(), std::move(object));
        }
    }
}

Expression ExpressionParser::parse_subscript(Expression object) {
    const auto parse_bound = [&] {
        return sees_any({":", "]"}) ? constant(nullptr) : parse_expression();
    };
    Expression first = sees(":") ? constant(nullptr) : parse_expression();
    if (!accept(":")) {
        return node(Type::item, "", std::move(object), std::move(first));
    }
    Expression result = node(Type::slice, "", std::move(object), std::move(first), parse_bound());
    add_operand(result, accept(":") ? parse_bound() : constant(nullptr));
    return result;
}

void ExpressionParser::parse_arguments(Expression &call) {
    while (!sees(")")) {
        if (sees("=", 1) || !call.labels.empty()) {
            call.labels.push_back(expect_name());
            expect("=");
        }
        add_operand(call, parse_expression());
        if (!accept(",")) {
            break;
        }
    }
    expect(")");
}

Expression ExpressionParser::parse_primary() {
    if (next().type == Token::Type::number) {
        return parse_number();
    }
    if (next().type == Token::Type::string) {
        Text text;
        while (next().type == Token::Type::string) {
            text.append(take().text);
        }
        return constant(std::move(text));
    }
    if (accept("(")) {
        Expression inner = sees(")") ? node(Type::tuple, "") : parse_tuple();
        expect(")");
        return inner;
    }
    if (accept("[")) {
        return parse_collection(Type::list, "]");
    }
    if (accept("{")) {
        return parse_collection(Type::dict, "}");
    }
    if (accept("true") || accept("True")) {
        return constant(true);
    }
    if (accept("false") || accept("False")) {
        return constant(false);
    }
    if (accept("none") || accept("None")) {
        return constant(nullptr);
    }
    if (!is_name(next().text)) {
        refuse("a value");
    }
    return node(Type::variable, expect_name());
}

Expression ExpressionParser::parse_number() {
    const std::string &digits = take().text;
    return digits.find_first_of(".eE") == std::string::npos ? constant(number_from<int64_t>(digits))
                                                            : constant(number_from<double>(digits));
}

Expression ExpressionParser::parse_collection(Type type, std::string_view closing) {
    Expression collection = node(type, "");
    while (!sees(closing)) {
        add_operand(collection, parse_expression());
        if (type == Type::dict) {
            expect(":");
            add_operand(collection, parse_expression());
        }
        if (!accept(",")) {
            break;
        }
    }
    expect(closing);
    return collection;
}

} // namespace backplane::jinja
