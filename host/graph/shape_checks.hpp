// How GraphBuilder refuses a node or a table entry.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string_view>

#include <fmt/core.h>

namespace backplane {

template <typename... Arguments>
void require(bool holds, std::string_view subject, fmt::format_string<Arguments...> problem,
             Arguments &&...arguments) {
    if (!holds) {
        throw std::invalid_argument(fmt::format(
            "{}: {}", subject, fmt::format(problem, std::forward<Arguments>(arguments)...)));
    }
}

inline bool is_multiple(uint32_t value, uint32_t unit) {
    return unit > 0 && value % unit == 0;
}

} // namespace backplane
