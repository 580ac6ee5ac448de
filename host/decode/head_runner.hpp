// Runs the steps of a model's draft head. They use the pages of the model's sequences, and change
// nothing but the head's own cache.
#pragma once

#include "executor.hpp"
#include "step_arrays.hpp"

namespace backplane {

// Consecutive positions of one sequence, each with the token after it and its hidden row.
struct HeadFeed {
    uint32_t sequence = 0;
    uint32_t first = 0;
    std::span<const int32_t> tokens;
    std::span<const float> hidden;
    bool guesses = true; // the token that follows the last
};

struct HeadGuess {
    int32_t token; // of the model's vocabulary, unless the head is another model's
    double probability;
    std::span<const float> hidden; // for the next position
};

class HeadRunner {
public:
    // The model has a draft head.
    HeadRunner(const ModelGraph &model, Executor &executor, const Sequences &sequences);

    bool has_cache() const { return facts_.has_cache; }
    uint32_t hidden_width() const { return hidden_width_; }

    // Returns the end of the positions that a step may have: that of the sequence's last page.
    uint32_t end_of(uint32_t sequence) const;

    // Returns a guess for each feed that asks for one, valid until the next call. No step of the
    // model may be in flight, and the feeds must keep to the limits of one.
    std::vector<HeadGuess> run(std::span<const HeadFeed> feeds);

private:
    DraftHeadFacts facts_;
    uint32_t subgraph_;
    Subgraph ports_;
    uint32_t hidden_width_;
    uint32_t top_k_width_;
    uint32_t sample_width_;
    Executor &executor_;
    Capacity capacity_;
    const Sequences &sequences_;
    StepArrays arrays_;
    StepResults results_;
    std::vector<float> hidden_;
    std::vector<float> next_positions_;
};

} // namespace backplane
