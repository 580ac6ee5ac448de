#pragma once

#include <chrono>
#include <utility>

namespace backplane {

class Stopwatch {
public:
    // Seconds since it was made, or since the last lap.
    double lap() {
        const Clock::time_point now = Clock::now();
        return std::chrono::duration<double>(now - std::exchange(start_, now)).count();
    }

private:
    using Clock = std::chrono::steady_clock;
    Clock::time_point start_ = Clock::now();
};

} // namespace backplane
