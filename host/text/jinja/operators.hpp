// What the signs of the language do to values.
#pragma once

#include <string_view>

#include "value.hpp"

namespace backplane::jinja {

// + - * / // % ** ~
Value calculate(std::string_view sign, const Value &left, const Value &right);

// == != < <= > >= in
bool compare(std::string_view sign, const Value &left, const Value &right);

// object.name looks for a method first, and object[key] for an item first. `name` outlives the
// result.
Value attribute(const Value &object, std::string_view name);
Value item(const Value &object, const Value &key);

Value slice(const Value &object, const Value &start, const Value &stop, const Value &step);

// How many of start, start + step and so on come before `stop`.
uint64_t count_steps(int64_t start, int64_t stop, int64_t step);

} // namespace backplane::jinja
