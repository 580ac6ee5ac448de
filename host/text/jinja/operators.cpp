#include "operators.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

#include "budget.hpp"
#include "builtins.hpp"
#include "error.hpp"
#include "printing.hpp"

namespace backplane::jinja {
namespace {

// Python rounds a quotient down, so a remainder has the sign of the divisor.
template <class Number>
bool was_rounded_up(Number remainder, Number divisor) {
    return remainder != 0 && (remainder < 0) != (divisor < 0);
}

Value calculate_integers(std::string_view sign, int64_t left, int64_t right) {
    int64_t result = 1;
    bool overflows = false;
    if (sign == "+") {
        overflows = __builtin_add_overflow(left, right, &result);
    } else if (sign == "-") {
        overflows = __builtin_sub_overflow(left, right, &result);
    } else if (sign == "*") {
        overflows = __builtin_mul_overflow(left, right, &result);
    } else if (sign == "**") {
        for (; right > 0 && !overflows; --right) {
            spend();
            overflows = __builtin_mul_overflow(result, left, &result);
        }
    } else if (left == INT64_MIN && right == -1) {
        overflows = true;
    } else {
        const bool adjusts = was_rounded_up(left % right, right);
        result = sign == "%" ? left % right + (adjusts ? right : 0) : left / right - adjusts;
    }
    if (overflows) {
        throw Error("the result of '{}' does not fit in 64 bits", sign);
    }
    return result;
}

double calculate_reals(std::string_view sign, double left, double right) {
    if (sign == "+" || sign == "-") {
        return sign == "+" ? left + right : left - right;
    }
    if (sign == "*" || sign == "**") {
        return sign == "*" ? left * right : std::pow(left, right);
    }
    if (sign == "%") {
        const double remainder = std::fmod(left, right);
        return was_rounded_up(remainder, right) ? remainder + right : remainder;
    }
    return sign == "/" ? left / right : std::floor(left / right);
}

Value calculate_numbers(std::string_view sign, const Value &left, const Value &right) {
    if ((sign == "/" || sign == "//" || sign == "%") && !right.is_true()) {
        throw Error("division by zero");
    }
    if (left.is_whole() && right.is_whole() && sign != "/" && (sign != "**" || right.real() >= 0)) {
        return calculate_integers(sign, left.integer(), right.integer());
    }
    return calculate_reals(sign, left.real(), right.real());
}

bool is_sequence(const Value &value) {
    return value.is(Kind::text) || value.is(Kind::list);
}

// `count` times `first`, then `last` if there is one.
Value concatenate(const Value &first, int64_t count, const Value &last = {}) {
    Text text;
    Values items;
    const auto add = [&](const Value &part) {
        if (part.is(Kind::text)) {
            text.append(part.text());
        } else if (part.is(Kind::list)) {
            spend(1 + part.items().size());
            items.insert(items.end(), part.items().begin(), part.items().end());
        }
    };
    for (; count > 0; --count) {
        add(first);
    }
    add(last);
    return first.is(Kind::text) ? Value(std::move(text)) : Value(std::move(items), first.form());
}

bool contains(const Value &whole, const Value &part) {
    if (whole.is(Kind::text)) {
        return find(whole.text().bytes(), part.text().bytes()) != Text::npos;
    }
    const Value sequence = whole.sequence();
    return std::ranges::find(sequence.items(), part) != sequence.items().end();
}

void require_defined(const Value &object) {
    if (object.is(Kind::undefined)) {
        throw Error("cannot look into {}", object.describe());
    }
}

// Counts a negative index from the end.
std::optional<size_t> position_in(size_t size, int64_t index) {
    const auto position = static_cast<size_t>(index) + (index < 0 ? size : 0);
    return position < size ? std::optional(position) : std::nullopt;
}

std::optional<Value> find_item(const Value &object, const Value &key) {
    if (object.is(Kind::dict)) {
        if (const Value *found = object.find(key)) {
            return *found;
        }
    } else if (object.is(Kind::space) && key.is(Kind::text)) {
        if (const auto found = object.attributes().find(key.text().bytes());
            found != object.attributes().end()) {
            return found->second;
        }
    } else if (object.is(Kind::list) && key.is_whole()) {
        if (const auto position = position_in(object.items().size(), key.integer())) {
            return object.items()[*position];
        }
    } else if (object.is(Kind::text) && key.is_whole()) {
        const std::vector<size_t> offsets = object.text().character_offsets();
        if (const auto position = position_in(offsets.size() - 1, key.integer())) {
            return object.text().part(offsets[*position], offsets[*position + 1]);
        }
    }
    return std::nullopt;
}

struct Selection {
    int64_t start;
    int64_t step;
    uint64_t count;

    size_t operator[](uint64_t index) const {
        return static_cast<size_t>(start + static_cast<int64_t>(index) * step);
    }
};

Selection select(int64_t size, const Value &start, const Value &stop, int64_t step) {
    const int64_t lowest = step < 0 ? -1 : 0;
    const int64_t highest = size + lowest;
    const auto resolve = [&](const Value &bound, int64_t fallback) {
        if (bound.is(Kind::none)) {
            return fallback;
        }
        return std::clamp(bound.integer() + (bound.integer() < 0 ? size : 0), lowest, highest);
    };
    const int64_t first = resolve(start, step < 0 ? highest : lowest);
    return {first, step, count_steps(first, resolve(stop, step < 0 ? lowest : highest), step)};
}

} // namespace

Value calculate(std::string_view sign, const Value &left, const Value &right) {
    if (sign == "~") {
        Text text = to_text(left);
        print(right, text);
        return text;
    }
    if (left.is_number() && right.is_number()) {
        return calculate_numbers(sign, left, right);
    }
    if (sign == "+" && is_sequence(left) && left.kind() == right.kind()) {
        return concatenate(left, 1, right);
    }
    if (sign == "*" && is_sequence(left) && right.is_whole()) {
        return concatenate(left, right.integer());
    }
    if (sign == "*" && left.is_whole() && is_sequence(right)) {
        return concatenate(right, left.integer());
    }
    throw Error("'{}' is not supported between {} and {}", sign, left.describe(), right.describe());
}

bool compare(std::string_view sign, const Value &left, const Value &right) {
    if (sign == "==" || sign == "!=") {
        return (left == right) == (sign == "==");
    }
    if (sign == "in") {
        return contains(right, left);
    }
    return (sign.starts_with('<') ? left < right : right < left) ||
           (sign.ends_with('=') && left == right);
}

Value attribute(const Value &object, std::string_view name) {
    require_defined(object);
    if (auto method = find_method(object, name)) {
        return std::move(*method);
    }
    return find_item(object, Text(name)).value_or(Value::undefined(name));
}

Value item(const Value &object, const Value &key) {
    require_defined(object);
    std::optional<Value> found = find_item(object, key);
    if (!found && key.is(Kind::text)) {
        found = find_method(object, key.text().bytes());
    }
    return found.value_or(Value());
}

Value slice(const Value &object, const Value &start, const Value &stop, const Value &step) {
    if (object.is(Kind::text)) {
        const std::vector<size_t> offsets = object.text().character_offsets();
        const Selection chosen = select(std::ssize(offsets) - 1, start, stop, step.integer_or(1));
        if (chosen.step == 1) {
            return object.text().part(offsets[chosen[0]], offsets[chosen[chosen.count]]);
        }
        Text text;
        for (uint64_t index = 0; index < chosen.count; ++index) {
            text.append(object.text(), offsets[chosen[index]], offsets[chosen[index] + 1]);
        }
        return text;
    }
    const Selection chosen = select(std::ssize(object.items()), start, stop, step.integer_or(1));
    Values items;
    for (uint64_t index = 0; index < chosen.count; ++index) {
        items.push_back(object.items()[chosen[index]]);
    }
    return {std::move(items), object.form()};
}

uint64_t count_steps(int64_t start, int64_t stop, int64_t step) {
    if (step == 0) {
        throw Error("a step cannot be zero");
    }
    const auto [low, high] = step > 0 ? std::pair(start, stop) : std::pair(stop, start);
    const uint64_t distance = static_cast<uint64_t>(high) - static_cast<uint64_t>(low);
    const uint64_t stride = step > 0 ? static_cast<uint64_t>(step) : -static_cast<uint64_t>(step);
    return low < high ? (distance - 1) / stride + 1 : 0;
}

} // namespace backplane::jinja
