#include "sampler.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

namespace backplane {
namespace {

constexpr size_t all_tokens = SIZE_MAX;

// Running sums of the probabilities at a temperature, up to a common factor.
std::vector<double> cumulative_weights(const std::vector<Candidate> &sorted, double temperature) {
    std::vector<double> sums(sorted.size());
    std::transform_inclusive_scan(
        sorted.begin(), sorted.end(), sums.begin(), std::plus<>(),
        [&](const Candidate &c) { return std::exp((c.logit - sorted[0].logit) / temperature); });
    return sums;
}

} // namespace

size_t Sampler::candidates_kept() const {
    if (options_.temperature <= 0) {
        return 1;
    }
    return options_.top_k == 0 ? all_tokens : options_.top_k;
}

size_t Sampler::candidates_needed() const {
    if (options_.repeat_penalty != 1 || candidates_kept() == all_tokens) {
        return all_tokens;
    }
    return candidates_kept() + options_.banned.size();
}

int32_t Sampler::choose(const Prediction &prediction, std::span<const int32_t> history) {
    std::vector<Candidate> candidates = prediction.all();
    std::erase_if(candidates, [&](const Candidate &candidate) {
        return std::ranges::find(options_.banned, candidate.id) != options_.banned.end();
    });
    if (candidates.empty()) {
        throw std::runtime_error("every token is banned");
    }
    if (options_.repeat_penalty != 1) {
        penalize(candidates, history);
    }
    keep_best(candidates, candidates_kept());
    cut_tail(candidates);
    return candidates.size() == 1 ? candidates[0].id : draw(candidates);
}

// A penalty needs all the logits, so the candidates are in the order of their ids.
void Sampler::penalize(std::vector<Candidate> &candidates, std::span<const int32_t> history) const {
    const auto window = history.last(std::min<size_t>(history.size(), options_.repeat_window));
    std::vector<int32_t> recent(window.begin(), window.end());
    std::ranges::sort(recent);
    recent.erase(std::unique(recent.begin(), recent.end()), recent.end());
    for (const int32_t id : recent) {
        for (Candidate &repeat : std::ranges::equal_range(candidates, id, {}, &Candidate::id)) {
            repeat.logit = repeat.logit > 0 ? repeat.logit / options_.repeat_penalty
                                            : repeat.logit * options_.repeat_penalty;
        }
    }
}

// Top-p keeps the fewest that reach that probability together, and min-p those that are at least
// that fraction as likely as the best. The best always stays.
void Sampler::cut_tail(std::vector<Candidate> &sorted) const {
    if (options_.top_p < 1) {
        const std::vector<double> sums = cumulative_weights(sorted, 1);
        sorted.resize(std::ranges::lower_bound(sums, options_.top_p * sums.back()) - sums.begin() +
                      1);
    }
    const float lowest = sorted[0].logit + std::log(std::clamp(options_.min_p, 0.0f, 1.0f));
    std::erase_if(sorted, [&](const Candidate &candidate) { return candidate.logit < lowest; });
}

// Not std::discrete_distribution, whose results for a seed differ between standard libraries.
int32_t Sampler::draw(const std::vector<Candidate> &sorted) {
    const std::vector<double> sums = cumulative_weights(sorted, options_.temperature);
    const double point = std::ldexp(static_cast<double>(random_()), -32) * sums.back();
    return sorted[std::ranges::upper_bound(sums, point) - sums.begin()].id;
}

} // namespace backplane
