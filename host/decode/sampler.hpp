// Chooses the next token. The filters have llama.cpp's defaults and order: biases, penalties,
// top-k, top-p, min-p, and only then temperature.
#pragma once

#include <map>
#include <random>

#include "prediction.hpp"

namespace backplane {

struct SamplingOptions {
    float temperature = 0.8f; // 0 or less takes the best
    uint32_t top_k = 40;      // 0 keeps all
    float top_p = 0.95f;
    float min_p = 0.05f;
    float repeat_penalty = 1;
    uint32_t repeat_window = 64; // how many of the last tokens are penalized
    uint32_t seed = 0;
    std::vector<int32_t> banned; // never sampled

    // Taken from the logit of each token that the sampler has chosen: once, and for each time.
    float presence_penalty = 0;
    float frequency_penalty = 0;
    std::map<int32_t, float> biases; // added to logits
};

class Sampler {
public:
    explicit Sampler(SamplingOptions options);

    // Returns how many of the model's best tokens `choose` must see.
    size_t candidates_needed() const;

    // Returns whether the sampled token will be the model's best token, unless that is banned.
    bool is_greedy() const { return options_.temperature <= 0 && !changes_logits(); }

    // `history` is the sequence so far, with its prompt.
    int32_t choose(const Prediction &prediction, std::span<const int32_t> history);

private:
    bool changes_logits() const;
    size_t candidates_kept() const;
    void change_logits(std::vector<Candidate> &candidates, std::span<const int32_t> history) const;
    void cut_tail(std::vector<Candidate> &sorted) const;
    int32_t draw(const std::vector<Candidate> &sorted);

    SamplingOptions options_;
    std::mt19937 random_;
    std::map<int32_t, uint32_t> times_chosen_;
};

// Returns EngineOptions::candidates for requests that all sample with these options, and that ask
// for the `asked` most likely tokens.
uint32_t candidates_to_rank(const SamplingOptions &options, size_t asked = 0);

} // namespace backplane
