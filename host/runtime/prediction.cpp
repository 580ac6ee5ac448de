#include "prediction.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace backplane {

void Prediction::check() const {
    if (!std::isfinite(top_k_.back())) {
        throw std::runtime_error(
            "the model's output is not a number: either its weights are damaged, or a key or value "
            "is too large for the 16-bit cache; download it again, or try the CPU with "
            "-ctk q8_0 -ctv q8_0");
    }
}

float Prediction::score(int32_t token) const {
    if (!logits_.empty()) {
        return log_probability(logits_[token]);
    }
    const std::vector<Candidate> best = ranked();
    return log_probability(std::ranges::find(best, token, &Candidate::id)->logit);
}

std::vector<Candidate> Prediction::candidates(size_t count) const {
    std::vector<Candidate> best = count <= top_k_.size() / 2 ? ranked() : all();
    keep_best(best, count);
    return best;
}

std::vector<Candidate> Prediction::all() const {
    if (logits_.empty()) {
        return ranked();
    }
    std::vector<Candidate> every(logits_.size());
    for (size_t id = 0; id < every.size(); ++id) {
        every[id] = {static_cast<int32_t>(id), logits_[id]};
    }
    return every;
}

std::vector<Candidate> Prediction::ranked() const {
    std::vector<Candidate> best(top_k_.size() / 2);
    for (size_t rank = 0; rank < best.size(); ++rank) {
        best[rank] = {static_cast<int32_t>(top_k_[rank]), top_k_[best.size() + rank]};
    }
    return best;
}

void keep_best(std::vector<Candidate> &candidates, size_t count) {
    const auto end =
        candidates.begin() + static_cast<ptrdiff_t>(std::min(count, candidates.size()));
    std::partial_sort(candidates.begin(), end, candidates.end(), Candidate::is_better);
    candidates.erase(end, candidates.end());
}

} // namespace backplane
