#include "sampler.hpp"

#include <algorithm>
#include <cmath>

namespace backplane {
namespace {

bp_adjustment no_adjustment(int32_t token) {
    return {.token = static_cast<uint32_t>(token), .repeat_penalty = 1};
}

} // namespace

Biases::Biases(const std::map<int32_t, float> &by_token) {
    std::vector<bp_adjustment> list;
    for (auto entry = by_token.lower_bound(0); entry != by_token.end(); ++entry) {
        list.emplace_back(no_adjustment(entry->first)).bias = entry->second;
    }
    list_ = std::make_shared<const std::vector<bp_adjustment>>(std::move(list));
}

size_t SamplingOptions::candidates_needed() const {
    const size_t kept = temperature <= 0 ? 1 : top_k;
    return kept == 0 || has_penalties() || !biases.list().empty() ? SIZE_MAX : kept + banned.size();
}

// If more candidates are needed than a device can rank, the host takes them from the logits.
uint32_t candidates_to_rank(const SamplingOptions &options, size_t asked) {
    const auto if_possible = [](size_t count) { return count <= BP_MAX_TOP_K ? count : 1; };
    return static_cast<uint32_t>(
        std::max(if_possible(options.candidates_needed()), if_possible(asked)));
}

Sampler::Sampler(const SamplingOptions &options, uint32_t vocabulary_size,
                 std::span<const int32_t> prompt)
    : options_(options), vocabulary_size_(vocabulary_size), random_(options.seed) {
    draw();
    if (penalizes_repeats()) {
        for (const int32_t token :
             prompt.last(std::min<size_t>(prompt.size(), options.repeat_window))) {
            ++counts_[token].recent;
        }
    }

    // All entries are made at once, since each insertion into the list would move its tail.
    std::vector<bp_adjustment> others;
    std::ranges::transform(options.banned, std::back_inserter(others), no_adjustment);
    for (const auto &[token, counts] : counts_) {
        others.push_back(no_adjustment(token));
    }
    constexpr auto token_of = &bp_adjustment::token;
    std::ranges::sort(others, {}, token_of);
    others.erase(std::ranges::unique(others, {}, token_of).begin(), others.end());
    std::ranges::set_union(options.biases.list(), others, std::back_inserter(adjustments_), {},
                           token_of, token_of);

    for (const int32_t token : options.banned) {
        adjustment_of(token).bias = -INFINITY;
    }
    for (const auto &[token, counts] : counts_) {
        penalize(token);
    }
}

bp_sampling Sampler::next() const {
    // A prompt may have tokens that the model cannot predict.
    const auto end =
        std::ranges::lower_bound(adjustments_, vocabulary_size_, {}, &bp_adjustment::token);
    return {.temperature = std::max(options_.temperature, 0.0f),
            .top_k = options_.top_k,
            .top_p = std::clamp(options_.top_p, 0.0f, 1.0f),
            .min_p = std::clamp(options_.min_p, 0.0f, 1.0f),
            .draw = draw_,
            .adjustment_count = static_cast<uint32_t>(end - adjustments_.begin()),
            .adjustments = adjustments_.data()};
}

void Sampler::accept(const Sampled &sampled, std::span<const int32_t> text) {
    if (sampled.used_draw) {
        draw();
    }
    if (!options_.has_penalties()) {
        return;
    }
    Counts &counts = counts_[sampled.token];
    ++counts.chosen;
    if (penalizes_repeats()) {
        ++counts.recent;
        if (text.size() >= options_.repeat_window) {
            const int32_t leaving = text[text.size() - options_.repeat_window];
            --counts_[leaving].recent;
            penalize(leaving);
        }
    }
    penalize(sampled.token);
}

bp_adjustment &Sampler::adjustment_of(int32_t token) {
    const bp_adjustment none = no_adjustment(token);
    const auto place =
        std::ranges::lower_bound(adjustments_, none.token, {}, &bp_adjustment::token);
    return place != adjustments_.end() && place->token == none.token
               ? *place
               : *adjustments_.insert(place, none);
}

void Sampler::penalize(int32_t token) {
    const auto [recent, chosen] = counts_.at(token);
    bp_adjustment &adjustment = adjustment_of(token);
    adjustment.repeat_penalty = recent != 0 ? options_.repeat_penalty : 1;
    adjustment.penalty = chosen != 0 ? options_.presence_penalty +
                                           options_.frequency_penalty * static_cast<float>(chosen)
                                     : 0;
    if (adjustment.bias == 0 && adjustment.repeat_penalty == 1 && adjustment.penalty == 0) {
        adjustments_.erase(adjustments_.begin() + (&adjustment - adjustments_.data()));
    }
}

// This avoids std::uniform_real_distribution, whose results for a seed differ between standard
// libraries. A float holds the first 24 bits of the number.
void Sampler::draw() {
    draw_ = std::ldexp(static_cast<float>(random_() >> 8), -24);
}

} // namespace backplane
