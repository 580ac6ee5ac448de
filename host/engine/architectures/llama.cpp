// LLaMA (Touvron et al., 2023) and its successors: RMS norm before each block, rotary positions,
// grouped-query attention, and a SwiGLU feed-forward network.
#include "architectures.hpp"

namespace backplane {

ValueId llama(ModelBuilder &g) {
    const AttentionShape shape = g.attention_shape();
    const auto epsilon = g.parameter<float>("attention.layer_norm_rms_epsilon");
    const WeightId frequencies = g.rope_frequencies(shape.head_size);
    const RopeParameters rope{.head_size = shape.head_size, .pairing = BP_ROPE_ADJACENT};

    ValueId x = g.embed(g.tensor("token_embd.weight"));
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);

        ValueId h = g.rms_norm(x, ".attn_norm", epsilon);
        const ValueId q = g.rope(g.linear(h, ".attn_q"), frequencies, rope);
        const ValueId k = g.rope(g.linear(h, ".attn_k"), frequencies, rope);
        const ValueId v = g.linear(h, ".attn_v");
        h = g.self_attention(q, k, v, shape);
        if (g.is_last_layer()) { // from here on, no token affects another
            h = g.select_rows(h);
            x = g.select_rows(x);
        }
        x = g.add(x, g.linear(h, ".attn_output"));

        h = g.rms_norm(x, ".ffn_norm", epsilon);
        const ValueId gate = g.linear(h, ".ffn_gate");
        const ValueId up = g.linear(h, ".ffn_up");
        x = g.add(x, g.linear(g.gated_activation(gate, up, BP_ACTIVATION_SILU), ".ffn_down"));
    }

    g.begin_output();
    return g.logits(g.rms_norm(x, "output_norm", epsilon));
}

} // namespace backplane
