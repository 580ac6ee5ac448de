// An architecture writes a model's forward pass, and returns the logits of the selected tokens.
#pragma once

#include "model_builder.hpp"

namespace backplane {

using Architecture = ValueId (*)(ModelBuilder &g);

// By GGUF's name for it. Throws for one that is unknown.
Architecture find_architecture(std::string_view name);

ValueId gemma2(ModelBuilder &g);
ValueId gemma3(ModelBuilder &g);
ValueId gemma4(ModelBuilder &g);
ValueId gpt2(ModelBuilder &g);
ValueId gpt_oss(ModelBuilder &g);
ValueId llama(ModelBuilder &g);
ValueId phi3(ModelBuilder &g);
ValueId qwen2(ModelBuilder &g);
ValueId qwen3(ModelBuilder &g);
ValueId qwen35(ModelBuilder &g);
ValueId smollm3(ModelBuilder &g);

// ---- Rotary positions (Su et al., 2021), in rope.cpp -------------------------------------------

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

// ---- The gated feed-forward network of the current layer, in feed_forward.cpp -----------------

// down(activation(gate(x)) * up(x)). `suffix` ends the three names: "_shexp" for a shared expert.
ValueId gated_network(ModelBuilder &g, ValueId x, uint32_t activation,
                      std::string_view suffix = {});

bool has_experts(const ModelBuilder &g);

// From a score for each expert, the ones that each token uses and their shares.
ValueId choose_experts(ModelBuilder &g, ValueId scores, WeightId factors = {});

// `part` is "gate" or "up": that product of each chosen expert.
ValueId expert_linear(ModelBuilder &g, ValueId x, ValueId routing, std::string_view part);

// The "down" products of the chosen experts, added up by their shares.
ValueId mix_experts(ModelBuilder &g, ValueId x, ValueId routing);

// gated_network() for each chosen expert, mixed.
ValueId gated_experts(ModelBuilder &g, ValueId x, ValueId routing, uint32_t activation);

// With SiLU, and with experts if the layer has a router.
ValueId swiglu(ModelBuilder &g, ValueId x);

} // namespace backplane
