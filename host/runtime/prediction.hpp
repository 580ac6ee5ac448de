// What the model expects after one token.
#pragma once

#include <cstdint>
#include <limits>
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

// What sampling gave for one row.
struct Sampled {
    int32_t token;
    bool used_draw; // false if just one token was left to choose
};

// Throws the error of a row whose mask and bans leave no token.
[[noreturn]] void throw_no_token_left();

// A view of one row of a step's results. It has `top_k`, `sample` or both.
class Prediction {
public:
    Prediction(std::span<const float> top_k, std::span<const float> logits,
               std::span<const float> sample = {}, std::span<const float> hidden = {})
        : top_k_(top_k), logits_(logits), sample_(sample), hidden_(hidden) {}

    // Throws if the prediction is not a number.
    void check() const;

    // Returns the most likely token. The step must have ranked the row, or sampled it greedily.
    int32_t best() const { return static_cast<int32_t>(top_k_.empty() ? sample_[0] : top_k_[0]); }

    // Returns what the device sampled, and throws if it had no token to choose.
    Sampled sampled() const;

    float log_probability(float logit) const { return logit - log_sum(); }

    // Returns the log-probability of the token that a handler received with this prediction.
    float score(int32_t token) const;

    // The logits are empty unless the step asked for them.
    std::span<const float> logits() const { return logits_; }

    // So is the row that a draft head goes on from.
    std::span<const float> hidden() const { return hidden_; }

    // Returns the best first. More than the engine was made to rank need a step with all the
    // logits.
    std::vector<Candidate> candidates(size_t count) const;

    // Returns the tokens that the step has ranked, the best first.
    std::vector<Candidate> ranked() const;

private:
    float log_sum() const { return top_k_.empty() ? sample_[2] : top_k_.back(); }

    std::span<const float> top_k_; // a row of BP_OP_TOP_K
    std::span<const float> logits_;
    std::span<const float> sample_; // a row of BP_OP_SAMPLE
    std::span<const float> hidden_;
};

// Collects the best of the candidates that it is offered, in time that is linear in their number.
class BestCandidates {
public:
    explicit BestCandidates(size_t count) : count_(count) {}

    // Among equal logits, the lower id must come first. A logit of -infinity is never kept.
    void offer(const Candidate &candidate) {
        if (candidate.logit > threshold_) {
            kept_.push_back(candidate);
            if (kept_.size() / 2 > count_) {
                cut();
            }
        }
    }

    // Returns them in no particular order.
    std::vector<Candidate> take();

private:
    void cut();

    size_t count_;
    float threshold_ = -std::numeric_limits<float>::infinity();
    std::vector<Candidate> kept_;
};

} // namespace backplane
