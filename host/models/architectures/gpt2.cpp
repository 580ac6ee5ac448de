// GPT-2 (Radford et al., 2019): learned positions, layer norm before each block, and a GELU
// feed-forward network.
#include "architectures.hpp"

namespace backplane {

ValueId gpt2(ModelBuilder &g) {
    ValueId x = g.embed(g.tensor("token_embd.weight"));
    x = g.add(x, g.embed_positions(g.tensor("position_embd.weight")));
    const uint32_t width = g.width(x);
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);

        ValueId h = g.layer_norm(x, ".attn_norm");
        const ValueId q = g.linear_part(h, ".attn_qkv", 0, width);
        const ValueId k = g.linear_part(h, ".attn_qkv", width, width);
        const ValueId v = g.linear_part(h, ".attn_qkv", 2 * width, width);
        h = g.needed_rows(g.self_attention(q, k, v, g.attention_shape()));
        x = g.needed_rows(x);
        x = g.add(x, g.linear(h, ".attn_output"));

        h = g.layer_norm(x, ".ffn_norm");
        h = g.activation(g.linear(h, ".ffn_up"), BP_ACTIVATION_GELU_TANH);
        x = g.add(x, g.linear(h, ".ffn_down"));
    }

    g.begin_output();
    return g.logits(g.layer_norm(x, "output_norm"));
}

} // namespace backplane
