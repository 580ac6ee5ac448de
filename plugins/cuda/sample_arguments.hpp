// The arguments of the kernel that samples.
#pragma once

#include "kernel_arguments.hpp"

namespace backplane::cuda {

constexpr uint32_t kSampleWidth = 4; // of its result
constexpr uint32_t kSampleThreads = 1024;
constexpr uint32_t kSampleGroup = 128; // logits, of which the best stands for all
constexpr uint32_t kMaxSampleSlices = kWarpSize;

// A bp_sampling, with its arrays on the card.
struct RowSampling {
    float temperature;
    uint32_t top_k;
    float top_p;
    float min_p;
    float draw;
    uint32_t adjustment_count;
    bp_adjustment *adjustments;
    const uint32_t *mask;
};

// The sum of exp(logit) over some logits is total * exp(highest).
struct ExponentialSum {
    float highest;
    float total;
};

struct alignas(16) SampleSlice {
    ExponentialSum original;
    ExponentialSum adjusted;
};

struct SampleArguments {
    float *logits; // which it changes
    uint32_t width;
    const RowSampling *rows;
    SampleSlice *slices;
    unsigned long long *group_keys;
    uint32_t *arrivals;
    int32_t *choices;
    float *out;
};

} // namespace backplane::cuda
