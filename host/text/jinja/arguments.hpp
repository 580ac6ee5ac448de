// The arguments of a call, by position and by name.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "value.hpp"

namespace backplane::jinja {

struct Arguments {
    Values positional;
    std::vector<std::pair<std::string_view, Value>> named;

    // The argument for each parameter, or null. Throws if one is left over.
    std::vector<const Value *> match(std::span<const std::string_view> parameters) const;

    // const auto [separator, limit] = arguments.bind("sep", "maxsplit"); those missing are
    // undefined.
    template <class... Names>
    auto bind(Names... names) const {
        const std::array<std::string_view, sizeof...(Names)> parameters = {names...};
        std::array<Value, sizeof...(Names)> values;
        fill(parameters, values);
        return values;
    }

private:
    void fill(std::span<const std::string_view> parameters, std::span<Value> values) const;
};

} // namespace backplane::jinja
