// Writes any model as one GGUF file of a chosen weight type.
#pragma once

#include <functional>

#include "model.hpp"

namespace backplane {

struct QuantizeOptions {
    bp_type type = BP_TYPE_Q8_0; // F16, Q8_0 or Q4_0
    bool pure = false;           // gives the output matrix of a Q4_0 model no finer type
    unsigned threads = 1;
    // Called with counts of weights, by one thread at a time.
    std::function<void(uint64_t done, uint64_t total)> progress;
};

// Holds about a megabyte of weights a thread. On failure `output` is left as it was.
void quantize(const Model &model, const std::filesystem::path &output,
              const QuantizeOptions &options);

} // namespace backplane
