// LLaMA (Touvron et al., 2023) and its successors: RMS norm before each block, rotary positions,
// grouped-query attention, and a SwiGLU feed-forward network. Mistral (Jiang et al., 2023) adds a
// sliding window, and Mixtral (Jiang et al., 2024) experts.
#include <cmath>
#include <cstring>

#include "architectures.hpp"
#include "tensor_views.hpp"

namespace backplane {
namespace {

struct LlamaVariant {
    uint32_t pairing; // which elements of a head RoPE turns together
    bool has_qk_norm = false;
    uint32_t nope_period = 0; // the last of each so many layers has no RoPE
    ValueId query_factors;
    std::string_view second_norm = ".ffn_norm";
};

ValueId llama_like(ModelBuilder &g, const LlamaVariant &variant) {
    const Rope rope = model_rope(g, variant.pairing);

    ValueId x = g.embed(g.tensor("token_embd.weight")); // [T, D]
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);
        const bool has_rope = variant.nope_period == 0 || (layer + 1) % variant.nope_period != 0;
        const QueryKeySteps steps{variant.has_qk_norm, variant.query_factors,
                                  has_rope ? &rope : nullptr};

        ValueId h = g.rms_norm(x, ".attn_norm"); // [T, D]
        h = g.needed_rows(attend(g, h, steps));  // [T, H*d]
        x = g.needed_rows(x);
        x = g.add(x, g.linear(h, ".attn_output")); // [T, D]

        x = add_swiglu(g, x, g.rms_norm(x, variant.second_norm)); // [T, D]
    }

    g.begin_output();
    return g.logits(g.rms_norm(x, "output_norm")); // [S, V]
}

// Returns 1 + slope * log(1 + floor(position / period)) for each token: [T, 1].
ValueId factors_by_position(ModelBuilder &g, double slope, uint32_t period) {
    const Tensor table{.name = "query factors",
                       .shape = {1, g.parameter<uint32_t>("context_length")}};
    const auto read = [=](uint64_t first, uint64_t count, std::byte *out) {
        for (uint64_t row = 0; row < count; ++row) {
            const uint64_t periods = (first + row) / period;
            const auto factor = static_cast<float>(1 + slope * std::log1p(periods));
            std::memcpy(out + row * sizeof factor, &factor, sizeof factor);
        }
    };
    return g.embed_positions(g.add_weight(computed(table, sizeof(float), read)));
}

} // namespace

ValueId llama(ModelBuilder &g) {
    return llama_like(g, {.pairing = BP_ROPE_ADJACENT});
}

// GLM-4.5 to 4.7 (GLM-4.5 Team, 2025) turn half of each head, and have DeepSeek V3's experts after
// their first layers. The Air models do not normalize their queries and keys.
ValueId glm4_moe(ModelBuilder &g) {
    return llama_like(g, {.pairing = BP_ROPE_HALVES,
                          .has_qk_norm = g.has(".attn_q_norm.weight"),
                          .second_norm = ".post_attention_norm"});
}

// MiniMax M2 (2025) normalizes the whole rows of its queries and keys, and routes by the sigmoid.
ValueId minimax_m2(ModelBuilder &g) {
    return llama_like(g, {.pairing = BP_ROPE_HALVES, .has_qk_norm = true});
}

// Ministral 3 and Devstral 2 sharpen the attention of tokens beyond their original context, as
// Llama 4 does. Mistral Small 3 does not.
ValueId mistral3(ModelBuilder &g) {
    LlamaVariant variant{.pairing = BP_ROPE_ADJACENT};
    if (const float slope = g.parameter("attention.temperature_scale", 0.0f); slope != 0) {
        const auto period = g.parameter<uint32_t>("rope.scaling.original_context_length");
        if (period == 0) {
            throw std::invalid_argument("its rope.scaling.original_context_length is 0");
        }
        if (g.context() > period) {
            variant.query_factors = factors_by_position(g, slope, period);
        }
    }
    return llama_like(g, variant);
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
