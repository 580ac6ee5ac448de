// value | name(arguments)
#include <algorithm>
#include <charconv>
#include <cmath>
#include <iterator>

#include "budget.hpp"
#include "builtins.hpp"
#include "error.hpp"
#include "file_error.hpp"
#include "operators.hpp"
#include "printing.hpp"

namespace backplane::jinja {
namespace {

using Form = Value::Form;

Values items_of(const Value &subject) {
    const Value sequence = subject.sequence();
    spend(sequence.items().size());
    return sequence.items();
}

// "function.name" leads through two levels.
Value follow(Value object, const Value &path) {
    if (!path.is(Kind::text)) {
        return path.is_absent() ? object : item(object, path);
    }
    for (Text &key : split(path.text(), ".")) {
        object = item(object, std::move(key));
    }
    return object;
}

// The arguments that a filter passes on to another filter or to a test.
Arguments after(size_t count, const Arguments &arguments) {
    if (arguments.positional.size() < count) {
        throw Error("the filter needs more arguments");
    }
    const auto start = std::next(arguments.positional.begin(), static_cast<ptrdiff_t>(count));
    return {{start, arguments.positional.end()}, arguments.named};
}

// A width, or the string itself.
Text indentation(const Value &width) {
    return to_text(width.is(Kind::text) ? width : calculate("*", Text(" "), width));
}

// Strings and numbers

Value string(const Value &subject, const Arguments &arguments) {
    arguments.bind();
    return to_text(subject);
}

Value trim(const Value &subject, const Arguments &arguments) {
    return attribute(to_text(subject), "strip")(arguments);
}

// Unlike the method, it starts no word after a digit or an apostrophe.
Value title(const Value &subject, const Arguments &arguments) {
    arguments.bind();
    return capitalize(to_text(subject), [](int32_t code_point) {
        return is_space(code_point) ||
               std::u32string_view(U"-({[<").find(static_cast<char32_t>(code_point)) != Text::npos;
    });
}

Value indent(const Value &subject, const Arguments &arguments) {
    const auto [width, first, blank] = arguments.bind("width", "first", "blank");
    const Text margin = indentation(width.is_absent() ? 4 : width);
    const std::vector<Text> lines = split_lines(subject.text().part(0).append("\n"));
    Text result;
    for (const Text &line : lines) {
        const bool is_first = &line == lines.data();
        result.append(is_first ? "" : "\n");
        if (is_first ? first.is_true() : blank.is_true() || !line.empty()) {
            result.append(margin);
        }
        result.append(line);
    }
    return result;
}

Value tojson(const Value &subject, const Arguments &arguments) {
    const auto [ascii_only, width, separators, sorts_keys] =
        arguments.bind("ensure_ascii", "indent", "separators", "sort_keys");
    JsonStyle style{.ascii_only = ascii_only.is_true(), .sorts_keys = sorts_keys.is_true()};
    if (!width.is_absent()) {
        style.indent = indentation(width);
        style.item_separator = Text(",");
    }
    if (!separators.is_absent()) {
        style.item_separator = item(separators, 0).text().part(0);
        style.key_separator = item(separators, 1).text().part(0);
    }
    return to_json(subject, style);
}

std::optional<double> to_real(const Value &subject) {
    if (subject.is_number() || subject.is(Kind::undefined)) {
        return subject.real();
    }
    if (subject.is(Kind::text)) {
        const std::string_view digits = strip(subject.text().bytes(), Side::both);
        const char *end = digits.data() + digits.size();
        double number = 0;
        spend(digits.size());
        if (const auto [stop, error] = std::from_chars(digits.data(), end, number);
            stop == end && error == std::errc()) {
            return number;
        }
    }
    return std::nullopt;
}

Value to_float(const Value &subject, const Arguments &arguments) {
    const auto [fallback] = arguments.bind("default");
    const auto number = to_real(subject);
    return number ? *number : fallback.is(Kind::undefined) ? 0.0 : fallback;
}

Value to_int(const Value &subject, const Arguments &arguments) {
    const auto [fallback] = arguments.bind("default");
    if (subject.is_whole()) {
        return subject.integer();
    }
    if (const auto number = to_real(subject); number && std::abs(*number) < 0x1p63) {
        return static_cast<int64_t>(*number);
    }
    return fallback.is(Kind::undefined) ? 0 : fallback;
}

Value absolute(const Value &subject, const Arguments &arguments) {
    arguments.bind();
    return calculate("*", subject, subject.real() < 0 ? -1 : 1);
}

Value or_default(const Value &subject, const Arguments &arguments) {
    const auto [fallback, if_false] = arguments.bind("default_value", "boolean");
    if (if_false.is_true() ? subject.is_true() : !subject.is(Kind::undefined)) {
        return subject;
    }
    return arguments.positional.empty() && fallback.is(Kind::undefined) ? Text() : fallback;
}

// Lists and dicts

Value length(const Value &subject, const Arguments &arguments) {
    arguments.bind();
    return subject.is(Kind::text) ? subject.text().character_offsets().size() - 1
                                  : subject.sequence().items().size();
}

Value list(const Value &subject, const Arguments &arguments) {
    arguments.bind();
    return items_of(subject);
}

template <int index>
Value pick(const Value &subject, const Arguments &arguments) {
    arguments.bind();
    return item(subject.is(Kind::text) ? subject : subject.sequence(), index);
}

Value reverse(const Value &subject, const Arguments &arguments) {
    arguments.bind();
    return slice(subject.is(Kind::text) ? subject : Value(items_of(subject), Form::generator),
                 nullptr, nullptr, -1);
}

Value join_filter(const Value &subject, const Arguments &arguments) {
    const auto [separator, path] = arguments.bind("d", "attribute");
    std::vector<Text> parts;
    for (const Value &element : items_of(subject)) {
        parts.push_back(to_text(follow(element, path)));
    }
    return join(parts, to_text(separator));
}

Value sum(const Value &subject, const Arguments &arguments) {
    const auto [path, start] = arguments.bind("attribute", "start");
    Value total = start.is_absent() ? 0 : start;
    for (const Value &element : items_of(subject)) {
        total = calculate("+", total, follow(element, path));
    }
    return total;
}

Value items(const Value &subject, const Arguments &arguments) {
    arguments.bind();
    if (!subject.is(Kind::dict) && !subject.is(Kind::undefined)) {
        subject.refuse("a dict");
    }
    return {subject.is(Kind::dict) ? items_of(attribute(subject, "items")({})) : Values(),
            Form::generator};
}

// Each element after the key by which it is compared.
Entries with_keys(const Value &subject, const Value &case_matters, const Value &path) {
    Entries keyed;
    for (const Value &element : items_of(subject)) {
        const Value key = follow(element, path);
        keyed.emplace_back(key.is(Kind::text) && !case_matters.is_true() ? lower(key.text()) : key,
                           element);
    }
    return keyed;
}

Value sorted(const Entries &keyed, bool is_reversed) {
    // Unlike std::sort, a tree stays in bounds when NaNs leave the order inconsistent.
    const auto comes_before = [&](const Value &left, const Value &right) {
        return is_reversed ? right < left : left < right;
    };
    Values result;
    for (const auto &entry : std::multimap<Value, Value, decltype(comes_before)>(
             keyed.begin(), keyed.end(), comes_before)) {
        result.push_back(entry.second);
    }
    return result;
}

Value sort(const Value &subject, const Arguments &arguments) {
    const auto [is_reversed, case_matters, path] =
        arguments.bind("reverse", "case_sensitive", "attribute");
    return sorted(with_keys(subject, case_matters, path), is_reversed.is_true());
}

Value dictsort(const Value &subject, const Arguments &arguments) {
    const auto [case_matters, by, is_reversed] = arguments.bind("case_sensitive", "by", "reverse");
    const int position = by == Value(Text("value")) ? 1 : 0;
    return sorted(with_keys(attribute(subject, "items")({}), case_matters, position),
                  is_reversed.is_true());
}

template <bool is_largest>
Value extreme(const Value &subject, const Arguments &arguments) {
    const auto [case_matters, path] = arguments.bind("case_sensitive", "attribute");
    return item(sorted(with_keys(subject, case_matters, path), is_largest), 0);
}

Value unique(const Value &subject, const Arguments &arguments) {
    const auto [case_matters, path] = arguments.bind("case_sensitive", "attribute");
    Values seen;
    Values result;
    for (const auto &[key, element] : with_keys(subject, case_matters, path)) {
        if (std::ranges::find(seen, key) == seen.end()) {
            seen.push_back(key);
            result.push_back(element);
        }
    }
    return {std::move(result), Form::generator};
}

Value map(const Value &subject, const Arguments &arguments) {
    Values result = subject.is_true() ? items_of(subject) : Values();
    for (Value &element : result) {
        if (arguments.positional.empty()) {
            const auto [path, fallback] = arguments.bind("attribute", "default");
            element = follow(element, path);
            element = element.is(Kind::undefined) && !fallback.is_absent() ? fallback : element;
            continue;
        }
        const std::string_view filter = arguments.positional[0].text().bytes();
        if (filter == "map") { // which could recurse as deep as the call is long
            throw Error("'map' cannot apply itself");
        }
        element = apply_filter(filter, element, after(1, arguments));
    }
    return {std::move(result), Form::generator};
}

template <bool keeps, bool by_attribute>
Value select(const Value &subject, const Arguments &arguments) {
    const Arguments test = after(by_attribute ? 1 : 0, arguments);
    Values result;
    for (const Value &element : subject.is_true() ? items_of(subject) : Values()) {
        const Value tested = by_attribute ? follow(element, arguments.positional[0]) : element;
        const bool passes = test.positional.empty() ? tested.is_true()
                                                    : passes_test(test.positional[0].text().bytes(),
                                                                  tested, after(1, test));
        if (passes == keeps) {
            result.push_back(element);
        }
    }
    return {std::move(result), Form::generator};
}

} // namespace

Value apply_filter(std::string_view name, const Value &subject, const Arguments &arguments) {
    static const Builtins filters = {
        {"abs", absolute},
        {"count", length},
        {"d", or_default},
        {"default", or_default},
        {"dictsort", dictsort},
        {"first", pick<0>},
        {"float", to_float},
        {"indent", indent},
        {"int", to_int},
        {"items", items},
        {"join", join_filter},
        {"last", pick<-1>},
        {"length", length},
        {"list", list},
        {"map", map},
        {"max", extreme<true>},
        {"min", extreme<false>},
        {"reject", select<false, false>},
        {"rejectattr", select<false, true>},
        {"reverse", reverse},
        {"safe", string},
        {"select", select<true, false>},
        {"selectattr", select<true, true>},
        {"sort", sort},
        {"string", string},
        {"sum", sum},
        {"title", title},
        {"tojson", tojson},
        {"trim", trim},
        {"unique", unique},
    };
    spend(1 + arguments.positional.size() + arguments.named.size());
    if (const auto filter = filters.find(name); filter != filters.end()) {
        return filter->second(subject, arguments);
    }
    if (name == "capitalize" || name == "lower" || name == "replace" || name == "upper") {
        return attribute(to_text(subject), name)(arguments);
    }
    throw Error("the filter {} is not supported", quoted_excerpt(name));
}

} // namespace backplane::jinja
