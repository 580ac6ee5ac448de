// gpt-oss (OpenAI, 2025): attention with sinks, a sliding window in every other layer, YaRN, and
// experts with biases and a clamped SwiGLU.
#include "architectures.hpp"

namespace backplane {

ValueId gpt_oss(ModelBuilder &g) {
    constexpr float limit = 7;
    constexpr float slope = 1.702f; // with which x * sigmoid(slope * x) is close to GELU
    const Rope rope = model_rope(g, BP_ROPE_HALVES);

    ValueId x = g.embed(g.tensor("token_embd.weight")); // [T, D]
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);
        AttentionShape shape = g.attention_shape();
        shape.parameters.sinks = g.tensor(".attn_sinks.weight");

        ValueId h = g.rms_norm(x, ".attn_norm");             // [T, D]
        const ValueId q = rope(g, g.linear(h, ".attn_q"));   // [T, H*d]
        const ValueId k = rope(g, g.linear(h, ".attn_k"));   // [T, G*d]
        const ValueId v = g.linear(h, ".attn_v");            // [T, G*d]
        h = g.needed_rows(g.self_attention(q, k, v, shape)); // [T, H*d]
        x = g.needed_rows(x);
        x = g.add(x, g.linear(h, ".attn_output")); // [T, D]

        h = g.rms_norm(x, ".post_attention_norm");                               // [T, D]
        const ValueId routing = choose_experts(g, g.linear(h, ".ffn_gate_inp")); // [T, 2*K]
        const ValueId gate = expert_linear(g, h, routing, "gate");               // [T, K*F]
        const ValueId up = expert_linear(g, h, routing, "up");                   // [T, K*F]
        x = g.add(x, mix_experts(g, g.clamped_gated_activation(gate, up, limit, slope), routing));
    }

    g.begin_output();
    return g.logits(g.rms_norm(x, "output_norm")); // [S, V]
}

} // namespace backplane
