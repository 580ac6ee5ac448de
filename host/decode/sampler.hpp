// Works out how each token of an answer is sampled. The filters have llama.cpp's defaults and
// order: biases, penalties, top-k, top-p, min-p, and only then temperature.
#pragma once

#include <map>
#include <memory>
#include <random>
#include <unordered_map>

#include "backplane/graph.h"
#include "prediction.hpp"

namespace backplane {

// Numbers to add to the logits of some tokens. All copies share one list.
class Biases {
public:
    Biases() = default;
    Biases(const std::map<int32_t, float> &by_token);
    Biases(std::initializer_list<std::pair<const int32_t, float>> pairs)
        : Biases(std::map(pairs)) {}

    // Returns them by rising token.
    std::span<const bp_adjustment> list() const {
        return list_ ? *list_ : std::span<const bp_adjustment>();
    }

private:
    std::shared_ptr<const std::vector<bp_adjustment>> list_;
};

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
    Biases biases;

    bool has_penalties() const {
        return repeat_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
    }

    // Returns whether the sampled token will be the model's best token, unless that is banned.
    bool takes_best() const {
        return temperature <= 0 && !has_penalties() && biases.list().empty();
    }

    // Returns how many of the model's best tokens the host must see to sample.
    size_t candidates_needed() const;
};

// Follows one answer. A token costs it the same however long the answer is.
class Sampler {
public:
    Sampler(const SamplingOptions &options, uint32_t vocabulary_size,
            std::span<const int32_t> prompt);

    // Returns how to sample the next token, without a mask. It is valid until `accept`.
    bp_sampling next() const;

    // Moves on by the token that was sampled. `text` is the prompt and the answer before that
    // token.
    void accept(const Sampled &sampled, std::span<const int32_t> text);

private:
    struct Counts {
        uint32_t recent = 0; // within the window of the repeat penalty
        uint32_t chosen = 0; // in the answer
    };

    bool penalizes_repeats() const {
        return options_.repeat_penalty != 1 && options_.repeat_window != 0;
    }
    bp_adjustment &adjustment_of(int32_t token);
    void penalize(int32_t token);
    void draw();

    SamplingOptions options_;
    uint32_t vocabulary_size_;
    std::mt19937 random_;
    float draw_ = 0;
    std::vector<bp_adjustment> adjustments_; // by rising token
    std::unordered_map<int32_t, Counts> counts_;
};

// Returns EngineOptions::candidates for requests that all sample with these options, and that ask
// for the `asked` most likely tokens.
uint32_t candidates_to_rank(const SamplingOptions &options, size_t asked = 0);

} // namespace backplane
