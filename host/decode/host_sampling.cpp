#include "host_sampling.hpp"

#include <algorithm>
#include <cmath>

namespace backplane {
namespace {

// Real logits have nearly all their probability in the few tokens that lie this close to the best.
constexpr float likely_range = 8;

struct Weighted : Candidate {
    double weight = 0;
};

float adjusted(float logit, const bp_adjustment &adjustment) {
    const float biased = logit + adjustment.bias;
    return (biased > 0 ? biased / adjustment.repeat_penalty : biased * adjustment.repeat_penalty) -
           adjustment.penalty;
}

// Returns the tokens that are left after the adjustments, the mask and top-k.
std::vector<Candidate> best_allowed(const bp_sampling &sampling, const Prediction &prediction) {
    BestCandidates best(sampling.temperature == 0 ? 1
                        : sampling.top_k == 0     ? SIZE_MAX
                                                  : sampling.top_k);
    const auto offer = [&best, mask = sampling.mask](uint32_t id, float logit) {
        if (!mask || (mask[id / 32] >> id % 32 & 1) != 0) {
            best.offer({static_cast<int32_t>(id), logit});
        }
    };
    const std::span adjustments(sampling.adjustments, sampling.adjustment_count);
    const std::span logits = prediction.logits();
    if (logits.empty()) {
        for (const Candidate &candidate : prediction.ranked()) {
            const auto id = static_cast<uint32_t>(candidate.id);
            const auto own = std::ranges::equal_range(adjustments, id, {}, &bp_adjustment::token);
            offer(id, own.empty() ? candidate.logit : adjusted(candidate.logit, own.front()));
        }
        return best.take();
    }
    uint32_t id = 0;
    const auto offer_until = [&](size_t end) {
        for (; id < end; ++id) {
            offer(id, logits[id]);
        }
    };
    for (const bp_adjustment &adjustment : adjustments) {
        offer_until(adjustment.token);
        offer(id, adjusted(logits[id], adjustment));
        ++id;
    }
    offer_until(logits.size());
    return best.take();
}

double total_weight(std::span<const Weighted> tokens) {
    double sum = 0;
    for (const Weighted &token : tokens) {
        sum += token.weight;
    }
    return sum;
}

// Returns the first rank at which `passes` accepts the running sum of the probabilities and that
// share of their total. The token of that rank is moved there, with all better ones before it.
template <class Comparison>
size_t select_by_probability(std::span<Weighted> tokens, float best, double temperature,
                             double share, Comparison passes) {
    for (Weighted &token : tokens) {
        token.weight = token.logit == best ? 1 : std::exp((token.logit - best) / temperature);
    }
    double wanted = share * total_weight(tokens);

    const auto is_likely = [&](const Weighted &token) {
        return token.logit >= best - likely_range;
    };
    std::span<Weighted> rest = tokens;
    size_t split = std::partition(rest.begin(), rest.end(), is_likely) - rest.begin();
    while (true) {
        const double sum = total_weight(rest.first(split));
        if (split == rest.size() || passes(sum, wanted)) {
            rest = rest.first(split);
        } else {
            wanted -= sum;
            rest = rest.subspan(split);
        }
        if (rest.size() == 1) {
            return rest.data() - tokens.data();
        }
        split = rest.size() / 2;
        std::nth_element(
            rest.begin(), rest.begin() + static_cast<ptrdiff_t>(split), rest.end(),
            [](const Weighted &a, const Weighted &b) { return Candidate::is_better(a, b); });
    }
}

} // namespace

Sampled sample_on_host(const bp_sampling &sampling, const Prediction &prediction) {
    const std::vector<Candidate> allowed = best_allowed(sampling, prediction);
    if (allowed.empty()) {
        throw_no_token_left();
    }
    const float best = std::ranges::max(allowed, {}, &Candidate::logit).logit;
    std::vector<Weighted> tokens(allowed.size());
    std::ranges::transform(allowed, tokens.begin(),
                           [](const Candidate &candidate) { return Weighted{candidate}; });

    if (sampling.top_p < 1) {
        tokens.resize(select_by_probability(tokens, best, 1, sampling.top_p, std::greater_equal()) +
                      1);
    }
    if (sampling.min_p > 0) {
        const float lowest = best + std::log(sampling.min_p);
        std::erase_if(tokens, [&](const Weighted &token) { return token.logit < lowest; });
    }
    if (tokens.size() == 1) {
        return {tokens[0].id, false};
    }
    const size_t rank =
        select_by_probability(tokens, best, sampling.temperature, sampling.draw, std::greater());
    return {tokens[rank].id, true};
}

} // namespace backplane
