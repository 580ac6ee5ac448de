#include "draft_costs.hpp"

#include <algorithm>
#include <numeric>

namespace backplane {
namespace {

// The first steps also warm the device up, so the quickest of this many counts.
constexpr uint64_t warmup_steps = 3;

// A cost is learnt from few steps, and one that is no longer measured decays over some hundred.
constexpr double time_weight = 1.0 / 4;
constexpr double decay_weight = 1.0 / 512;

constexpr double min_draft_chance = 0.1;

// A cost is assumed to be low until it is measured, so that every length that might pay is tried.
double optimistic_cost(size_t length) {
    return 1 + 0.1 * static_cast<double>(length);
}

// A step during which the machine did something else must not count for much.
void add_time(double &average, double sample) {
    move_towards(average, std::min(sample, 2 * average), time_weight);
}

size_t mean_length(size_t drafted, size_t answers) {
    return (drafted + answers - 1) / answers;
}

} // namespace

uint32_t length_at_depth(const DraftChances &chances, uint32_t depth) {
    const auto is_likely = [](double chance) { return chance >= min_draft_chance; };
    return static_cast<uint32_t>(std::ranges::count_if(std::span(chances).first(depth), is_likely));
}

void move_towards(double &average, double sample, double weight) {
    average += weight * (sample - average);
}

void UsualTime::add(double seconds) {
    if (++count_ <= warmup_steps || seconds_ == 0) {
        seconds_ = seconds_ == 0 ? seconds : std::min(seconds_, seconds);
    } else {
        add_time(seconds_, seconds);
    }
}

double UsualTime::seconds() const {
    return count_ < warmup_steps ? 0 : seconds_;
}

DraftCosts::DraftCosts() {
    for (Batch &batch : batches_) {
        for (size_t length = 0; length < batch.costs.size(); ++length) {
            batch.costs[length] = optimistic_cost(length);
        }
    }
}

// A wrong guess of a cost wastes more in a larger batch, so there it is tried again less often.
void DraftCosts::add_step(size_t answers, size_t drafted, double seconds) {
    auto &[plain, costs] = batches_.at(answers - 1);
    if (drafted == 0) {
        plain.add(seconds);
    } else if (plain.seconds() > 0) {
        add_time(costs.at(mean_length(drafted, answers)), std::max(1.0, seconds / plain.seconds()));
    }
    for (size_t length = 1; length < costs.size(); ++length) {
        move_towards(costs[length], optimistic_cost(length),
                     decay_weight / static_cast<double>(answers));
    }
}

DraftPlan DraftCosts::best_plan(std::span<const DraftChances> answers, double seconds_per_depth,
                                uint32_t written) const {
    const auto &[plain, costs] = batches_.at(answers.size() - 1);
    DraftPlan best;
    for (uint32_t depth = 0; depth <= max_draft_tokens && plain.seconds() > 0; ++depth) {
        size_t drafted = 0;
        double accepted = 0;
        for (const DraftChances &chances : answers) {
            const uint32_t length = length_at_depth(chances, depth);
            drafted += length;
            accepted += std::reduce(chances.begin(), chances.begin() + length);
        }
        // A longer draft is never cheaper.
        const double cost =
            std::ranges::max(std::span(costs).first(mean_length(drafted, answers.size()) + 1)) +
            std::max(depth, written) * seconds_per_depth / plain.seconds();
        const double gain = (1 + accepted / static_cast<double>(answers.size())) / cost;
        if (gain > best.gain) {
            best = {depth, gain};
        }
    }
    return best;
}

} // namespace backplane
