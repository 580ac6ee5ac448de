// Gemma 3 (Gemma Team, 2025): Gemma 2 with five local layers to each global one, a RoPE for each
// kind, and normalized queries and keys in place of the cap on their scores.
#include <cmath>

#include "architectures.hpp"

namespace backplane {

ValueId gemma3(ModelBuilder &g) {
    const Rope global = model_rope(g, BP_ROPE_HALVES);
    const Rope local = local_rope(g, BP_ROPE_HALVES);

    ValueId x = g.embed(g.tensor("token_embd.weight")); // [T, D]
    x = g.scale(x, std::sqrt(static_cast<float>(g.width(x))));
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);
        const AttentionShape shape = g.attention_shape();
        const Rope &rope = shape.is_local ? local : global;

        ValueId h = g.rms_norm(x, ".attn_norm");                                       // [T, D]
        const ValueId q = rope(g, g.rms_norm(g.linear(h, ".attn_q"), ".attn_q_norm")); // [T, H*d]
        const ValueId k = rope(g, g.rms_norm(g.linear(h, ".attn_k"), ".attn_k_norm")); // [T, G*d]
        const ValueId v = g.linear(h, ".attn_v");                                      // [T, G*d]
        h = g.needed_rows(g.self_attention(q, k, v, shape));                           // [T, H*d]
        x = g.needed_rows(x);
        x = g.add(x, g.rms_norm(g.linear(h, ".attn_output"), ".post_attention_norm")); // [T, D]

        h = gated_network(g, g.rms_norm(x, ".ffn_norm"), BP_ACTIVATION_GELU_TANH); // [T, D]
        x = g.add(x, g.rms_norm(h, ".post_ffw_norm"));                             // [T, D]
    }

    g.begin_output();
    x = g.rms_norm(x, "output_norm");
    return g.logits(x, g.parameter("final_logit_softcapping", 0.0f)); // [S, V]
}

} // namespace backplane
