// OLMo 2 (Team OLMo, 2024): LLaMA with RMS norm after each block instead of before it, and on the
// whole rows of the queries and keys. OLMo 3 (2025) gives three layers in four a sliding window.
#include "architectures.hpp"

namespace backplane {

ValueId olmo2(ModelBuilder &g) {
    const Rope global = model_rope(g, BP_ROPE_HALVES);
    const bool has_window = g.parameter("attention.sliding_window", 0U) != 0;
    const Rope local = has_window ? local_rope(g, BP_ROPE_HALVES) : global;

    ValueId x = g.embed(g.tensor("token_embd.weight")); // [T, D]
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);
        const Rope &rope = g.attention_shape().is_local ? local : global;

        ValueId h = g.needed_rows(attend(g, x, {.has_norms = true, .rope = &rope})); // [T, H*d]
        x = g.needed_rows(x);
        x = g.add(x, g.rms_norm(g.linear(h, ".attn_output"), ".post_attention_norm")); // [T, D]

        h = gated_network(g, x, BP_ACTIVATION_SILU);   // [T, D]
        x = g.add(x, g.rms_norm(h, ".post_ffw_norm")); // [T, D]
    }

    g.begin_output();
    return g.logits(g.rms_norm(x, "output_norm")); // [S, V]
}

} // namespace backplane
