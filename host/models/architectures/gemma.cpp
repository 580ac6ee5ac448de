// Gemma 2 (Gemma Team, 2024): RMS norm before and after each block, a sliding window in every other
// layer, a GeGLU feed-forward network, and soft caps on the scores and the logits. Gemma 3 (2025)
// has five local layers to each global one, a RoPE for each kind, and normalized queries and keys
// in place of the cap on their scores.
#include <cmath>

#include "architectures.hpp"

namespace backplane {
namespace {

ValueId gemma(ModelBuilder &g, bool is_gemma3) {
    const Rope global = model_rope(g, BP_ROPE_HALVES);
    const Rope local = is_gemma3 ? local_rope(g, BP_ROPE_HALVES) : global;

    ValueId x = g.embed(g.tensor("token_embd.weight")); // [T, D]
    x = g.scale(x, std::sqrt(static_cast<float>(g.width(x))));
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);
        const Rope &rope = g.attention_shape().is_local ? local : global;

        ValueId h = g.rms_norm(x, ".attn_norm");                                  // [T, D]
        h = g.needed_rows(attend(g, h, {.has_norms = is_gemma3, .rope = &rope})); // [T, H*d]
        x = g.needed_rows(x);
        x = g.add(x, g.rms_norm(g.linear(h, ".attn_output"), ".post_attention_norm")); // [T, D]

        h = gated_network(g, g.rms_norm(x, ".ffn_norm"), BP_ACTIVATION_GELU_TANH); // [T, D]
        x = g.add(x, g.rms_norm(h, ".post_ffw_norm"));                             // [T, D]
    }

    g.begin_output();
    constexpr std::string_view cap_key = "final_logit_softcapping";
    const float cap = is_gemma3 ? g.parameter(cap_key, 0.0f) : g.parameter<float>(cap_key);
    return g.logits(g.rms_norm(x, "output_norm"), cap); // [S, V]
}

} // namespace

ValueId gemma2(ModelBuilder &g) {
    return gemma(g, false);
}

ValueId gemma3(ModelBuilder &g) {
    return gemma(g, true);
}

} // namespace backplane
