// Gemma 2 (Gemma Team, 2024): RMS norm before and after each block, a sliding window in every other
// layer, a GeGLU feed-forward network, and soft caps on the scores and the logits.
#include <cmath>

#include "architectures.hpp"

namespace backplane {

ValueId gemma2(ModelBuilder &g) {
    const Rope rope = model_rope(g, BP_ROPE_HALVES);

    ValueId x = g.embed(g.tensor("token_embd.weight")); // [T, D]
    x = g.scale(x, std::sqrt(static_cast<float>(g.width(x))));
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);
        const AttentionShape shape = g.attention_shape();

        ValueId h = g.rms_norm(x, ".attn_norm");             // [T, D]
        const ValueId q = rope(g, g.linear(h, ".attn_q"));   // [T, H*d]
        const ValueId k = rope(g, g.linear(h, ".attn_k"));   // [T, G*d]
        const ValueId v = g.linear(h, ".attn_v");            // [T, G*d]
        h = g.needed_rows(g.self_attention(q, k, v, shape)); // [T, H*d]
        x = g.needed_rows(x);
        x = g.add(x, g.rms_norm(g.linear(h, ".attn_output"), ".post_attention_norm")); // [T, D]

        h = gated_network(g, g.rms_norm(x, ".ffn_norm"), BP_ACTIVATION_GELU_TANH); // [T, D]
        x = g.add(x, g.rms_norm(h, ".post_ffw_norm"));                             // [T, D]
    }

    g.begin_output();
    x = g.rms_norm(x, "output_norm");
    return g.logits(x, g.parameter<float>("final_logit_softcapping")); // [S, V]
}

} // namespace backplane
