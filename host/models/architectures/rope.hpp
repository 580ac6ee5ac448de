// Rotary positions (Su et al., 2021), and the ways of stretching them over a longer context.
#pragma once

#include "model_builder.hpp"

namespace backplane {

struct Rope {
    WeightId frequencies;
    RopeParameters parameters;

    ValueId operator()(GraphBuilder &g, ValueId x) const {
        return g.rope(x, frequencies, parameters);
    }
};

// From the model's rope.* numbers and divisors: plain, linear, YaRN, Llama 3's or long RoPE.
Rope model_rope(ModelBuilder &g, uint32_t pairing);

// For Gemma's layers with a window, which have a base of their own and are never stretched.
Rope local_rope(ModelBuilder &g, uint32_t pairing);

} // namespace backplane
