// Learns from the times of steps how many tokens of prompts one may have while answers wait for it.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <functional>

#include "clock.hpp"

namespace backplane {

using StepClock = std::function<std::chrono::steady_clock::time_point()>;

class StepBudget {
public:
    // A step's time grows more slowly than its tokens. So the budget errs on the low side after a
    // quick step, and only a slow one may lower it.
    void record(size_t answer_tokens, size_t prompt_tokens, double seconds) {
        if (prompt_tokens == 0) {
            answer_seconds_ = seconds;
        }
        const double target = std::max(target_seconds, 2 * answer_seconds_);
        const double fitting =
            static_cast<double>(answer_tokens + prompt_tokens) * target / std::max(seconds, 1e-9);
        tokens_ = seconds > target ? fitting : std::max(tokens_, fitting);
    }

    // Prompts always get as many tokens as the answers, and enough to be worth reading the weights.
    size_t prompt_tokens(size_t answer_tokens, size_t limit) const {
        if (tokens_ == 0 || tokens_ >= static_cast<double>(answer_tokens + limit)) {
            return limit;
        }
        const size_t total = std::max(static_cast<size_t>(tokens_), 2 * answer_tokens);
        return std::min(std::max(total - answer_tokens, min_prompt_tokens), limit);
    }

private:
    // A stream at this pace is still about as fast as people read, and a large GPU computes a whole
    // batch in less. Where the answers alone take longer than half of it, they may take twice as
    // long.
    static constexpr double target_seconds = 0.15;
    static constexpr size_t min_prompt_tokens = 16;

    double tokens_ = 0;         // of a step that takes the target's time; 0 until one was timed
    double answer_seconds_ = 0; // of the last step without a prompt
};

} // namespace backplane
