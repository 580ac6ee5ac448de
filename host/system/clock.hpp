#pragma once

#include <chrono>

namespace backplane {

inline double seconds_between(std::chrono::steady_clock::time_point first,
                              std::chrono::steady_clock::time_point last) {
    return std::chrono::duration<double>(last - first).count();
}

} // namespace backplane
