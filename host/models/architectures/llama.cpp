// LLaMA (Touvron et al., 2023) and its successors: RMS norm before each block, rotary positions,
// grouped-query attention, and a SwiGLU feed-forward network. Mistral (Jiang et al., 2023) adds a
// sliding window, and Mixtral (Jiang et al., 2024) experts.
#include "architectures.hpp"

namespace backplane {
namespace {

struct LlamaVariant {
    uint32_t pairing; // which elements of a head RoPE turns together
    bool has_qk_norm = false;
    uint32_t nope_period = 0; // the last of each so many layers has no RoPE
};

ValueId llama_like(ModelBuilder &g, const LlamaVariant &variant) {
    const Rope rope = model_rope(g, variant.pairing);

    ValueId x = g.embed(g.tensor("token_embd.weight")); // [T, D]
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);
        const bool has_rope = variant.nope_period == 0 || (layer + 1) % variant.nope_period != 0;
        const auto positioned = [&](ValueId heads, std::string_view norm) {
            heads = variant.has_qk_norm ? g.rms_norm(heads, norm) : heads;
            return has_rope ? rope(g, heads) : heads;
        };

        ValueId h = g.rms_norm(x, ".attn_norm");                              // [T, D]
        const ValueId q = positioned(g.linear(h, ".attn_q"), ".attn_q_norm"); // [T, H*d]
        const ValueId k = positioned(g.linear(h, ".attn_k"), ".attn_k_norm"); // [T, G*d]
        const ValueId v = g.linear(h, ".attn_v");                             // [T, G*d]
        h = g.needed_rows(g.self_attention(q, k, v, g.attention_shape()));    // [T, H*d]
        x = g.needed_rows(x);
        x = g.add(x, g.linear(h, ".attn_output")); // [T, D]

        x = g.add(x, swiglu(g, g.rms_norm(x, ".ffn_norm"))); // [T, D]
    }

    g.begin_output();
    return g.logits(g.rms_norm(x, "output_norm")); // [S, V]
}

} // namespace

ValueId llama(ModelBuilder &g) {
    return llama_like(g, {.pairing = BP_ROPE_ADJACENT});
}

// Qwen 2 and 2.5 (Yang et al., 2024) add biases to the queries, keys and values.
ValueId qwen2(ModelBuilder &g) {
    return llama_like(g, {.pairing = BP_ROPE_HALVES});
}

// Qwen 3 (Yang et al., 2025), dense or with experts, normalizes each head of the queries and keys.
ValueId qwen3(ModelBuilder &g) {
    return llama_like(g, {.pairing = BP_ROPE_HALVES, .has_qk_norm = true});
}

// SmolLM3 (Bakouch et al., 2025) gives every fourth layer no positions.
ValueId smollm3(ModelBuilder &g) {
    return llama_like(g, {.pairing = BP_ROPE_ADJACENT, .nope_period = 4});
}

} // namespace backplane
