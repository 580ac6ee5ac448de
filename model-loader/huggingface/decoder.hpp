// What LLaMA's descendants in transformers have in common.
#pragma once

#include "architecture.hpp"

namespace backplane::huggingface {

// Those of an architecture's class of configuration. A size of 0 has to be given, or follows from
// the others.
struct DecoderDefaults {
    uint32_t context = 0;
    uint32_t heads = 0;
    uint32_t kv_heads = 0;
    uint32_t head_size = 0;
    double epsilon = 1e-6;
    double rope_base = 10000;
    double rotated_share = 0; // of a head; 0 where the architecture always rotates all of it
    bool uses_gelu = false;   // or SiLU
    bool ties_embeddings = false;
};

class Decoder {
public:
    // Sets the sizes that every decoder has.
    Decoder(const JsonNode &config, const Keys &keys, const DecoderDefaults &defaults);

    // Gives a window to the layers that layer_types names, or without it to those that `slides`.
    // Returns which have it.
    std::vector<bool> set_window(uint32_t window,
                                 const std::function<bool(uint32_t layer)> &slides) const;

    void set_experts(const JsonNode &count, const JsonNode &used, const JsonNode &width) const;

    // Sets the RoPE, and adds LLaMA's rules for the names that `own` has none for.
    Architecture finish(std::vector<TensorRule> own) const;

    uint32_t layers;
    uint32_t heads;
    uint32_t kv_heads;
    uint32_t head_size;

private:
    const JsonNode &config_;
    const Keys &keys_;
    DecoderDefaults defaults_;
};

// For experts under "mlp.experts", whether they are stored one by one or all together.
std::vector<TensorRule> with_expert_rules(std::vector<TensorRule> rules);

// For norms that multiply by 1 + w, where GGUF stores the sum: all that have no other rule.
Architecture with_shifted_norms(Architecture architecture);

// Like JsonNode::size_or, but may be 0.
uint32_t count_or(const JsonNode &node, uint32_t fallback);

// Checks the length of one side of a tensor against what config.json says of it.
void require_heads(const Tensor &tensor, uint64_t length, uint64_t heads, uint64_t head_size);

} // namespace backplane::huggingface
