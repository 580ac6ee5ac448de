// For plugins written in C++: sizes in whole units. No part of the ABI.
#pragma once

namespace backplane::plugin {

template <class Number>
constexpr Number divide_up(Number value, Number unit) {
    return (value + unit - 1) / unit;
}

template <class Number>
constexpr Number round_up(Number value, Number unit) {
    return divide_up(value, unit) * unit;
}

} // namespace backplane::plugin
