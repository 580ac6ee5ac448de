// What the model expects after one token.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace backplane {

struct Candidate {
    int32_t id;
    float logit;

    // BP_OP_TOP_K has this order too: the higher logit first, and among equals the lower id.
    static bool is_better(const Candidate &a, const Candidate &b) {
        return a.logit != b.logit ? a.logit > b.logit : a.id < b.id;
    }
};

// A view of a step's results.
class Prediction {
public:
    Prediction(std::span<const float> top_k, std::span<const float> logits)
        : top_k_(top_k), logits_(logits) {}

    // Throws if the prediction is not a number.
    void check() const;

    int32_t best() const { return static_cast<int32_t>(top_k_[0]); }
    float log_probability(float logit) const { return logit - top_k_.back(); }

    // Returns the log-probability of the token that a handler received with this prediction.
    float score(int32_t token) const;

    // The logits are empty unless the step asked for them.
    std::span<const float> logits() const { return logits_; }

    // Returns the best first. More than the engine was made to rank need a step with all the
    // logits.
    std::vector<Candidate> candidates(size_t count) const;

    // Returns every token in the order of the ids or, without the logits, only the ranked ones.
    std::vector<Candidate> all() const;

private:
    std::vector<Candidate> ranked() const;

    std::span<const float> top_k_; // a row of BP_OP_TOP_K
    std::span<const float> logits_;
};

// Sorts the best `count` to the front, and drops the rest.
void keep_best(std::vector<Candidate> &candidates, size_t count);

} // namespace backplane
