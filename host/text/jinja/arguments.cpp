#include "arguments.hpp"

#include <algorithm>

#include "budget.hpp"
#include "error.hpp"

namespace backplane::jinja {

std::vector<const Value *> Arguments::match(std::span<const std::string_view> parameters) const {
    if (positional.size() > parameters.size()) {
        throw Error("the call has {} arguments, but at most {} are supported", positional.size(),
                    parameters.size());
    }
    spend(parameters.size() * (1 + named.size()));
    std::vector<const Value *> matched(parameters.size());
    for (size_t index = 0; index < positional.size(); ++index) {
        matched[index] = &positional[index];
    }
    for (const auto &[name, value] : named) {
        const auto index =
            static_cast<size_t>(std::ranges::find(parameters, name) - parameters.begin());
        if (index == parameters.size() || matched[index]) {
            throw Error("the argument '{}' is not supported, or is given twice", name);
        }
        matched[index] = &value;
    }
    return matched;
}

void Arguments::fill(std::span<const std::string_view> parameters, std::span<Value> values) const {
    const std::vector<const Value *> matched = match(parameters);
    for (size_t index = 0; index < matched.size(); ++index) {
        values[index] = matched[index] ? *matched[index] : Value::undefined(parameters[index]);
    }
}

} // namespace backplane::jinja
