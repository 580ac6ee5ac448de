// The filters, tests, methods and functions that a template finds ready.
#pragma once

#include <optional>
#include <string_view>

#include "arguments.hpp"

namespace backplane::jinja {

using Builtin = Value (*)(const Value &subject, const Arguments &arguments);
using Builtins = std::map<std::string_view, Builtin>;

// These throw for a name that is not supported.
Value apply_filter(std::string_view name, const Value &subject, const Arguments &arguments);
bool passes_test(std::string_view name, const Value &subject, const Arguments &arguments);

// A function that is bound to the object.
std::optional<Value> find_method(const Value &object, std::string_view name);

// Jinja's own but `namespace`, which the evaluator supplies, and those that transformers adds.
Variables global_functions();

} // namespace backplane::jinja
