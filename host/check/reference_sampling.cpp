#include "reference_sampling.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace backplane::check {
namespace {

struct RankedToken {
    double score;
    uint32_t token;
};

using Ranking = std::vector<RankedToken>;

// This is step 1 of the definition. A token that drops out gets -infinity.
std::vector<double> scores_of(Row logits, const bp_sampling &sampling) {
    std::vector<double> z(logits.begin(), logits.end());
    for (const auto &[token, bias, repeat_penalty, penalty] :
         std::span(sampling.adjustments, sampling.adjustment_count)) {
        const double v = z.at(token) + bias;
        z[token] = (v > 0 ? v / repeat_penalty : v * repeat_penalty) - penalty;
    }
    for (size_t token = 0; token < z.size() && sampling.mask; ++token) {
        if ((sampling.mask[token / 32] >> token % 32 & 1) == 0) {
            z[token] = -INFINITY;
        }
    }
    return z;
}

// These are steps 2 and 3.
Ranking rank(Row scores, const bp_sampling &sampling) {
    Ranking ranking;
    for (uint32_t token = 0; token < scores.size(); ++token) {
        if (scores[token] > -INFINITY) {
            ranking.push_back({scores[token], token});
        }
    }
    const auto is_better = [](const RankedToken &a, const RankedToken &b) {
        return a.score != b.score ? a.score > b.score : a.token < b.token;
    };
    const size_t count = sampling.temperature == 0 ? 1 : sampling.top_k;
    if (count != 0 && count < ranking.size()) {
        std::nth_element(ranking.data(), &ranking[count], ranking.data() + ranking.size(),
                         is_better);
        ranking.resize(count);
    }
    std::sort(ranking.begin(), ranking.end(), is_better);
    return ranking;
}

std::vector<double> running_sums(std::span<const RankedToken> ranking, double temperature) {
    std::vector<double> sums;
    double sum = 0;
    for (const RankedToken &entry : ranking) {
        sums.push_back(sum += std::exp((entry.score - ranking[0].score) / temperature));
    }
    return sums;
}

// These are steps 4 and 5. Where `lean` is 1 or -1, they keep the most or the fewest that the
// tolerance allows.
std::span<const RankedToken> kept(const Ranking &ranking, const bp_sampling &sampling, int lean) {
    size_t count = ranking.size();
    if (const double top_p = sampling.top_p + lean * BP_TOLERANCE_SAMPLE;
        sampling.top_p < 1 && top_p < 1) {
        const std::vector<double> sums = running_sums(ranking, 1);
        count = std::ranges::lower_bound(sums, top_p * sums.back()) - sums.begin() + 1;
    }
    if (sampling.min_p > 0) {
        const double gap = std::log(double{sampling.min_p});
        const double rounding = gap == 0 ? 0 : FLT_EPSILON * (std::abs(ranking[0].score) - gap);
        while (count > 1 && ranking[count - 1].score < ranking[0].score + gap - lean * rounding) {
            --count;
        }
    }
    return std::span(ranking).first(count);
}

// Returns the place in the ranking that step 6 chooses, or the last or first that it may.
size_t drawn_place(const Ranking &ranking, const bp_sampling &sampling, int lean = 0) {
    if (sampling.temperature == 0) {
        return 0;
    }
    const std::vector<double> sums =
        running_sums(kept(ranking, sampling, lean), sampling.temperature);
    const double point = (sampling.draw + lean * BP_TOLERANCE_SAMPLE) * sums.back();
    return std::upper_bound(sums.begin(), sums.end() - 1, point) - sums.begin();
}

// Returns how far f32 arithmetic may take an adjusted logit from its exact value.
double rounding_of(double logit, const bp_adjustment &adjustment) {
    const double factor = std::max(adjustment.repeat_penalty, 1 / adjustment.repeat_penalty);
    return 2 * FLT_EPSILON *
           (std::abs(logit + adjustment.bias) * factor + std::abs(adjustment.penalty));
}

} // namespace

Matrix sample(const Matrix &logits, std::span<const bp_sampling> rows) {
    Matrix y(logits.rows, 4);
    for (size_t r = 0; r < logits.rows; ++r) {
        const Row x = logits.row(r);
        const bool has_nan = std::ranges::any_of(x, [](double e) { return std::isnan(e); });
        const Ranking ranking = has_nan ? Ranking() : rank(scores_of(x, rows[r]), rows[r]);
        const uint32_t choice = ranking.empty() ? 0 : ranking[drawn_place(ranking, rows[r])].token;
        y.row(r)[0] = choice;
        y.row(r)[1] = ranking.empty() ? NAN : x[choice];
        y.row(r)[2] = log_sum_exp(x);
        y.row(r)[3] = !ranking.empty() && kept(ranking, rows[r], 0).size() > 1;
    }
    return y;
}

std::vector<double> probabilities(Row logits, const bp_sampling &sampling) {
    const Ranking ranking = rank(scores_of(logits, sampling), sampling);
    const std::vector<double> sums = running_sums(kept(ranking, sampling, 0), sampling.temperature);
    std::vector<double> chances(logits.size());
    for (size_t i = 0; i < sums.size(); ++i) {
        chances[ranking[i].token] = (sums[i] - (i == 0 ? 0 : sums[i - 1])) / sums.back();
    }
    return chances;
}

// A later place follows from a larger draw and from more tokens kept, so the places that are
// allowed form one run. Rounding can also move adjusted tokens past their neighbours, so the chosen
// one and the others are each tried at both ends of what it can do.
bool may_choose(Row logits, const bp_sampling &sampling, uint32_t token, bool had_several) {
    const std::vector<double> exact = scores_of(logits, sampling);
    constexpr std::pair<int, int> leans[] = {{0, 0}, {1, 1}, {-1, -1}, {1, -1}, {-1, 1}};
    for (const auto &[own, others] : std::span(leans, sampling.adjustment_count == 0 ? 1 : 5)) {
        std::vector<double> scores = exact;
        for (const bp_adjustment &change :
             std::span(sampling.adjustments, sampling.adjustment_count)) {
            if (double &score = scores[change.token]; std::isfinite(score)) {
                score += (change.token == token ? own : others) *
                         rounding_of(logits[change.token], change);
            }
        }
        const Ranking ranking = rank(scores, sampling);
        const size_t place =
            std::ranges::find(ranking, token, &RankedToken::token) - ranking.begin();
        if (place < ranking.size() && place >= drawn_place(ranking, sampling, -1) &&
            place <= drawn_place(ranking, sampling, 1) &&
            (kept(ranking, sampling, had_several ? 1 : -1).size() > 1) == had_several) {
            return true;
        }
    }
    return false;
}

} // namespace backplane::check
