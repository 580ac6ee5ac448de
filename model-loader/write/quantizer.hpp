// Writes any model as one GGUF file of a chosen weight type.
#pragma once

#include <functional>
#include <optional>

#include "model.hpp"

namespace backplane {

struct QuantizeOptions {
    // This is the type of a recipe (see recipes.hpp), or none to copy every tensor as it is.
    std::optional<bp_type> type = BP_TYPE_Q8_0;
    bool is_small = false; // asks for Q4_K_S in place of Q4_K_M
    bool pure = false;     // gives no matrix a finer type
    unsigned threads = 1;
    bool keeps_own_types = false; // in a copy, which then no other program can read
    // One thread at a time calls this, with counts of weights. It may throw, to stop the work.
    std::function<void(uint64_t done, uint64_t total)> progress;
};

// Holds about a megabyte of weights a thread. On failure `output` is left as it was.
void quantize(const Model &model, const std::filesystem::path &output,
              const QuantizeOptions &options);

} // namespace backplane
