#include "prompt_lookup.hpp"

#include <algorithm>
#include <utility>

namespace backplane {
namespace {

// The first steps also warm the device up, so the quickest of this many counts.
constexpr uint64_t warmup_steps = 3;

// A smaller gain is within the noise of the clock.
constexpr double min_gain = 1.1;

// These weigh the newest sample in moving averages. A text changes within a few sentences, a cost
// is learnt from few steps, and a cost that is no longer measured decays over some hundred steps.
constexpr double outcome_weight = 1.0 / 16;
constexpr double time_weight = 1.0 / 4;
constexpr double decay_weight = 1.0 / 512;

// A cost is assumed to be low until it is measured, so that every length that might pay is tried.
double optimistic_cost(uint32_t drafted) {
    return 1 + 0.1 * drafted;
}

void move_towards(double &average, double sample, double weight) {
    average += weight * (sample - average);
}

// A step during which the machine did something else must not count for much.
void add_time(double &average, double sample) {
    move_towards(average, std::min(sample, 2 * average), time_weight);
}

} // namespace

Repetition find_repetition(std::span<const int32_t> text) {
    Repetition best;
    for (size_t next = text.size(); next-- > 1 && best.length < Repetition::longest;) {
        uint32_t length = 0;
        while (length < std::min<size_t>(next, Repetition::longest) &&
               text[next - 1 - length] == text[text.size() - 1 - length]) {
            ++length;
        }
        if (length > best.length) {
            best = {length, next};
        }
    }
    return best;
}

// A draft that reaches the end of the text goes round again.
std::vector<int32_t> draft_after(std::span<const int32_t> text, const Repetition &repetition,
                                 uint32_t count) {
    const std::span<const int32_t> continuation = text.subspan(repetition.next);
    std::vector<int32_t> tokens;
    for (uint32_t i = 0; i < count; ++i) {
        tokens.push_back(continuation[i % continuation.size()]);
    }
    return tokens;
}

DraftStatistics::DraftStatistics() {
    for (uint32_t length = 0; length < chances_.size(); ++length) {
        chances_[length] = length / (length + 4.0); // a prior, which the text soon replaces
    }
    for (uint32_t drafted = 0; drafted < costs_.size(); ++drafted) {
        costs_[drafted] = optimistic_cost(drafted);
    }
}

void DraftStatistics::add_outcome(uint32_t repetition_length, bool was_right) {
    move_towards(chances_.at(repetition_length), was_right ? 1 : 0, outcome_weight);
}

void DraftStatistics::add_step(uint32_t drafted, double seconds) {
    if (drafted != 0) {
        add_time(costs_.at(drafted), std::max(1.0, seconds / plain_seconds_));
    } else if (++plain_steps_ <= warmup_steps || plain_seconds_ == 0) {
        plain_seconds_ = plain_seconds_ == 0 ? seconds : std::min(plain_seconds_, seconds);
    } else {
        add_time(plain_seconds_, seconds);
    }
    for (uint32_t length = 1; length < costs_.size(); ++length) {
        move_towards(costs_[length], optimistic_cost(length), decay_weight);
    }
}

uint32_t DraftStatistics::best_length(uint32_t repetition_length, uint32_t max_length) const {
    if (repetition_length == 0 || plain_steps_ < warmup_steps || plain_seconds_ == 0) {
        return 0;
    }
    uint32_t best = 0;
    double best_gain = min_gain;
    double chance = 1; // that all tokens so far are right
    double tokens = 1; // that the step is expected to give
    double cost = 1;   // a longer draft is never cheaper
    for (uint32_t length = 1; length <= std::min(max_length, max_draft_tokens); ++length) {
        chance *= chances_[std::min(repetition_length + length - 1, Repetition::longest)];
        tokens += chance;
        cost = std::max(cost, costs_[length]);
        if (tokens / cost > best_gain) {
            best_gain = tokens / cost;
            best = length;
        }
    }
    return best;
}

// Each token since the last call tells whether the repetition before it was right. After a pause,
// the tokens that were missed are skipped, since each would cost a search of the whole text.
uint32_t PromptLookup::draft_length(uint64_t request, std::span<const int32_t> text,
                                    uint32_t max_length) {
    if (std::exchange(request_, request) != request || text.size() - seen_ > 1 + max_draft_tokens) {
        seen_ = text.size() - 1;
        repetition_ = {};
    }
    while (seen_ < text.size()) {
        if (repetition_.length != 0) {
            statistics_.add_outcome(repetition_.length, text[seen_] == text[repetition_.next]);
        }
        repetition_ = find_repetition(text.first(++seen_));
    }
    return statistics_.best_length(repetition_.length, max_length);
}

} // namespace backplane
