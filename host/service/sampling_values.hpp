// Which values the sampling options may have, and which ones a model recommends.
#pragma once

#include <cfloat>

#include "metadata.hpp"
#include "sampler.hpp"

namespace backplane {

// One of the sampling options that are real numbers.
struct SamplingNumber {
    const char *name;
    float SamplingOptions::*member;
    float min; // the sampler takes every finite value from this one up

    // Values outside this range are of no use. A server refuses them, while a program on the same
    // machine may have them.
    double useful_min;
    double useful_max;

    const char *model_key = nullptr; // under which a model may recommend a value
};

inline constexpr SamplingNumber sampling_numbers[] = {
    {"temperature", &SamplingOptions::temperature, 0, 0, 100, "general.sampling.temp"},
    {"top_p", &SamplingOptions::top_p, 0, 0, 1, "general.sampling.top_p"},
    {"min_p", &SamplingOptions::min_p, 0, 0, 1, "general.sampling.min_p"},
    {"presence_penalty", &SamplingOptions::presence_penalty, -FLT_MAX, -2, 2},
    {"frequency_penalty", &SamplingOptions::frequency_penalty, -FLT_MAX, -2, 2},
    {"repeat_penalty", &SamplingOptions::repeat_penalty, FLT_TRUE_MIN, 0.01, 100,
     "general.sampling.penalty_repeat"},
};

// Throws std::invalid_argument, which names the option, unless the sampler can take these values.
void check_sampling(const SamplingOptions &options);

// Returns llama.cpp's letter for each of these samplers that we have.
std::string sampler_letters(const std::vector<std::string> &names);

// Turns off each sampler whose letter is missing. Those that we lack are off anyway. Throws
// std::invalid_argument, with the end of a sentence, for another order than ours.
void keep_samplers(std::string letters, SamplingOptions &options);

// Returns our defaults, overridden by the model's general.sampling.* keys. It warns of each
// recommendation that cannot be followed.
SamplingOptions recommended_sampling(const Metadata &metadata);

} // namespace backplane
