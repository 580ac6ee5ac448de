// GPT-2 (Radford et al., 2019): learned positions, layer norm before each block, and a GELU
// feed-forward network.
#include "architectures.hpp"

namespace backplane {

ValueId gpt2(ModelBuilder &g) {
    ValueId x = g.embed(g.tensor("token_embd.weight"));                // [T, D]
    x = g.add(x, g.embed_positions(g.tensor("position_embd.weight"))); // [T, D]
    const uint32_t width = g.width(x);
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);

        ValueId h = g.layer_norm(x, ".attn_norm");                         // [T, D]
        const ValueId q = g.linear_part(h, ".attn_qkv", 0, width);         // [T, D]
        const ValueId k = g.linear_part(h, ".attn_qkv", width, width);     // [T, D]
        const ValueId v = g.linear_part(h, ".attn_qkv", 2 * width, width); // [T, D]
        h = g.needed_rows(g.self_attention(q, k, v, g.attention_shape())); // [T, D]
        x = g.needed_rows(x);
        x = g.add(x, g.linear(h, ".attn_output")); // [T, D]

        h = g.layer_norm(x, ".ffn_norm");                                  // [T, D]
        h = g.activation(g.linear(h, ".ffn_up"), BP_ACTIVATION_GELU_TANH); // [T, F]
        x = g.add(x, g.linear(h, ".ffn_down"));                            // [T, D]
    }

    g.begin_output();
    return g.logits(g.layer_norm(x, "output_norm")); // [S, V]
}

} // namespace backplane
