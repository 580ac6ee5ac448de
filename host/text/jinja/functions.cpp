// The global functions, and the tests that follow `is`.
#include <ctime>

#include "budget.hpp"
#include "builtins.hpp"
#include "error.hpp"
#include "file_error.hpp"
#include "operators.hpp"
#include "printing.hpp"

namespace backplane::jinja {
namespace {

Value range(const Arguments &arguments) {
    constexpr uint64_t longest = 100'000; // as in Jinja's sandbox
    const auto [first, second, third] = arguments.bind("start", "stop", "step");
    const bool has_start = arguments.positional.size() > 1;
    const int64_t start = has_start ? first.integer() : 0;
    const int64_t step = third.integer_or(1);
    const uint64_t count = count_steps(start, (has_start ? second : first).integer(), step);
    if (count > longest) {
        throw Error("the range exceeds the limit of {} numbers", longest);
    }
    Values numbers;
    for (uint64_t index = 0; index < count; ++index) {
        numbers.emplace_back(index == 0 ? start : numbers.back().integer() + step);
    }
    return numbers;
}

Value dict(const Arguments &arguments) {
    Entries entries;
    for (const Value &other : arguments.positional) {
        spend(other.entries().size());
        entries.insert(entries.end(), other.entries().begin(), other.entries().end());
    }
    for (const auto &[name, value] : arguments.named) {
        entries.emplace_back(Text(name), value);
    }
    return entries;
}

Value raise_exception(const Arguments &arguments) {
    const auto [message] = arguments.bind("message");
    throw Error("{}", printable(to_text(message).bytes()));
}

Value strftime_now(const Arguments &arguments) {
    const auto [format] = arguments.bind("format");
    const std::time_t now = std::time(nullptr);
    std::tm local{};
    localtime_r(&now, &local);

    char date[256];
    spend_on_bytes(format.text().size() + sizeof date);
    const std::string pattern(format.text().bytes());
    const size_t length = std::strftime(date, sizeof date, pattern.c_str(), &local);
    if (length == 0 && !pattern.empty()) {
        throw Error("the date exceeds the limit of {} bytes", sizeof date - 1);
    }
    return Text({date, length}, format.text().has_quoted_bytes(0, pattern.size()));
}

bool is_iterable(const Value &value) {
    return value.is(Kind::text) || value.is(Kind::list) || value.is(Kind::dict) ||
           value.is(Kind::undefined);
}

bool is_divisible(const Value &number, const Value &divisor) {
    return !calculate("%", number, divisor).is_true();
}

} // namespace

bool passes_test(std::string_view name, const Value &subject, const Arguments &arguments) {
    static const std::map<std::string_view, Kind> kinds = {
        {"boolean", Kind::boolean}, {"callable", Kind::function},   {"float", Kind::real},
        {"integer", Kind::integer}, {"mapping", Kind::dict},        {"none", Kind::none},
        {"string", Kind::text},     {"undefined", Kind::undefined},
    };
    static const std::map<std::string_view, bool (*)(const Value &)> properties = {
        {"defined", [](const Value &value) { return !value.is(Kind::undefined); }},
        {"even", [](const Value &value) { return is_divisible(value, 2); }},
        {"false", [](const Value &value) { return value.is(Kind::boolean) && !value.is_true(); }},
        {"iterable", is_iterable},
        {"number", [](const Value &value) { return value.is_number(); }},
        {"odd", [](const Value &value) { return calculate("%", value, 2) == 1; }},
        {"sequence",
         [](const Value &value) {
             return is_iterable(value) && value.form() != Value::Form::generator;
         }},
        {"true", [](const Value &value) { return value.is(Kind::boolean) && value.is_true(); }},
    };
    static const std::map<std::string_view, std::string_view> signs = {
        {"==", "=="},         {"eq", "=="}, {"equalto", "=="}, {"!=", "!="},
        {"ne", "!="},         {"<", "<"},   {"lt", "<"},       {"lessthan", "<"},
        {"<=", "<="},         {"le", "<="}, {">", ">"},        {"gt", ">"},
        {"greaterthan", ">"}, {">=", ">="}, {"ge", ">="},      {"in", "in"},
    };

    if (const auto kind = kinds.find(name); kind != kinds.end()) {
        arguments.bind();
        return subject.is(kind->second);
    }
    if (const auto property = properties.find(name); property != properties.end()) {
        arguments.bind();
        return property->second(subject);
    }
    const auto [other] = arguments.bind("other");
    if (const auto sign = signs.find(name); sign != signs.end()) {
        return compare(sign->second, subject, other);
    }
    if (name == "divisibleby") {
        return is_divisible(subject, other);
    }
    if (name == "sameas" && (other.is(Kind::none) || other.is(Kind::boolean))) {
        return subject.kind() == other.kind() && subject == other;
    }
    throw Error("the test {} is not supported", quoted_excerpt(name));
}

Variables global_functions() {
    return {{"dict", Value::function(dict)},
            {"raise_exception", Value::function(raise_exception)},
            {"range", Value::function(range)},
            {"strftime_now", Value::function(strftime_now)}};
}

} // namespace backplane::jinja
