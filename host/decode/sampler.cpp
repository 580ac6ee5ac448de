#include "sampler.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <stdexcept>

#include "backplane/graph.h"

namespace backplane {
namespace {

constexpr size_t all_tokens = SIZE_MAX;

// Returns the running sums of the probabilities at a temperature, up to a common factor.
std::vector<double> cumulative_weights(const std::vector<Candidate> &sorted, double temperature) {
    std::vector<double> sums(sorted.size());
    std::transform_inclusive_scan(
        sorted.begin(), sorted.end(), sums.begin(), std::plus<>(),
        [&](const Candidate &c) { return std::exp((c.logit - sorted[0].logit) / temperature); });
    return sums;
}

} // namespace

// If more candidates are needed than a device can rank, the host takes them from the logits.
uint32_t candidates_to_rank(const SamplingOptions &options, size_t asked) {
    const size_t needed = std::max(Sampler(options).candidates_needed(), asked);
    return needed <= BP_MAX_TOP_K ? static_cast<uint32_t>(needed) : 1;
}

Sampler::Sampler(SamplingOptions options) : options_(std::move(options)), random_(options_.seed) {
    std::ranges::sort(options_.banned);
}

bool Sampler::changes_logits() const {
    return options_.repeat_penalty != 1 || options_.presence_penalty != 0 ||
           options_.frequency_penalty != 0 || !options_.biases.empty();
}

size_t Sampler::candidates_kept() const {
    if (options_.temperature <= 0) {
        return 1;
    }
    return options_.top_k == 0 ? all_tokens : options_.top_k;
}

size_t Sampler::candidates_needed() const {
    if (changes_logits() || candidates_kept() == all_tokens) {
        return all_tokens;
    }
    return candidates_kept() + options_.banned.size();
}

int32_t Sampler::choose(const Prediction &prediction, std::span<const int32_t> history) {
    std::vector<Candidate> candidates = prediction.all();
    std::erase_if(candidates, [&](const Candidate &candidate) {
        return std::ranges::binary_search(options_.banned, candidate.id);
    });
    if (candidates.empty()) {
        throw std::runtime_error("every token is banned");
    }
    if (changes_logits()) {
        change_logits(candidates, history);
    }
    keep_best(candidates, candidates_kept());
    cut_tail(candidates);
    const int32_t token = candidates.size() == 1 ? candidates[0].id : draw(candidates);
    ++times_chosen_[token];
    return token;
}

// This runs only on all the logits, so the candidates are in the order of their ids.
void Sampler::change_logits(std::vector<Candidate> &candidates,
                            std::span<const int32_t> history) const {
    const auto with_id = [&](int32_t id) {
        return std::ranges::equal_range(candidates, id, {}, &Candidate::id);
    };
    for (const auto &[id, bias] : options_.biases) {
        for (Candidate &biased : with_id(id)) {
            biased.logit += bias;
        }
    }

    const auto window = history.last(std::min<size_t>(history.size(), options_.repeat_window));
    for (const int32_t id : std::set(window.begin(), window.end())) {
        for (Candidate &repeat : with_id(id)) {
            repeat.logit = repeat.logit > 0 ? repeat.logit / options_.repeat_penalty
                                            : repeat.logit * options_.repeat_penalty;
        }
    }

    for (const auto &[id, times] : times_chosen_) {
        for (Candidate &chosen : with_id(id)) {
            chosen.logit -=
                options_.presence_penalty + options_.frequency_penalty * static_cast<float>(times);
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

// This avoids std::discrete_distribution, whose results for a seed differ between standard
// libraries.
int32_t Sampler::draw(const std::vector<Candidate> &sorted) {
    const std::vector<double> sums = cumulative_weights(sorted, options_.temperature);
    const double point = std::ldexp(static_cast<double>(random_()), -32) * sums.back();
    return sorted[std::ranges::upper_bound(sums, point) - sums.begin()].id;
}

} // namespace backplane
