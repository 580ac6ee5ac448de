#include "prediction.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace backplane {

void throw_no_token_left() {
    throw std::runtime_error("every token is banned, or is not allowed at this place");
}

void Prediction::check() const {
    if (!std::isfinite(log_sum())) {
        throw std::runtime_error(
            "the model's output is not a number: either its weights are damaged, or a key or value "
            "is too large for the 16-bit cache; download it again, or try the CPU with "
            "-ctk q8_0 -ctv q8_0");
    }
}

Sampled Prediction::sampled() const {
    if (std::isnan(sample_[1])) {
        throw_no_token_left();
    }
    return {static_cast<int32_t>(sample_[0]), sample_[3] != 0};
}

// Only a token whose logit is -infinity can be neither sampled nor ranked when it is asked for.
float Prediction::score(int32_t token) const {
    if (!sample_.empty() && static_cast<int32_t>(sample_[0]) == token) {
        return log_probability(sample_[1]);
    }
    if (static_cast<size_t>(token) < logits_.size()) {
        return log_probability(logits_[token]);
    }
    const std::vector<Candidate> best = ranked();
    const auto found = std::ranges::find(best, token, &Candidate::id);
    return found == best.end() ? -INFINITY : log_probability(found->logit);
}

std::vector<Candidate> Prediction::candidates(size_t count) const {
    std::vector<Candidate> best = ranked();
    if (count <= best.size() || logits_.empty()) {
        best.resize(std::min(count, best.size()));
        return best;
    }
    BestCandidates collector(count);
    for (size_t id = 0; id < logits_.size(); ++id) {
        collector.offer({static_cast<int32_t>(id), logits_[id]});
    }
    best = collector.take();
    std::ranges::sort(best, Candidate::is_better);
    return best;
}

std::vector<Candidate> Prediction::ranked() const {
    std::vector<Candidate> best(top_k_.size() / 2);
    for (size_t rank = 0; rank < best.size(); ++rank) {
        best[rank] = {static_cast<int32_t>(top_k_[rank]), top_k_[best.size() + rank]};
    }
    return best;
}

std::vector<Candidate> BestCandidates::take() {
    if (kept_.size() > count_) {
        cut();
    }
    return std::move(kept_);
}

void BestCandidates::cut() {
    const auto end = kept_.begin() + static_cast<ptrdiff_t>(count_);
    std::ranges::nth_element(kept_, end, Candidate::is_better);
    threshold_ = end->logit;
    kept_.erase(end, kept_.end());
}

} // namespace backplane
