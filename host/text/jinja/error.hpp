#pragma once

#include <cstdint>
#include <stdexcept>
#include <utility>

#include <fmt/core.h>

namespace backplane::jinja {

// Those that leave a Template read "line 3: cause".
class Error : public std::runtime_error {
public:
    template <class... Arguments>
    explicit Error(fmt::format_string<Arguments...> message, Arguments &&...arguments)
        : std::runtime_error(fmt::format(message, std::forward<Arguments>(arguments)...)) {}

    Error at(uint32_t line) const { return Error("line {}: {}", line, what()); }
};

} // namespace backplane::jinja
