// Qwen 2 and 2.5 (Yang et al., 2024): LLaMA with biases on the queries, keys and values. Its files
// keep the rows of those in the order that pairs the halves of a head.
#include "architectures.hpp"

namespace backplane {

ValueId qwen2(ModelBuilder &g) {
    const Rope rope = model_rope(g, BP_ROPE_HALVES);

    ValueId x = g.embed(g.tensor("token_embd.weight"));
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);

        ValueId h = g.rms_norm(x, ".attn_norm");
        const ValueId q = rope(g, g.linear(h, ".attn_q"));
        const ValueId k = rope(g, g.linear(h, ".attn_k"));
        const ValueId v = g.linear(h, ".attn_v");
        h = g.needed_rows(g.self_attention(q, k, v, g.attention_shape()));
        x = g.needed_rows(x);
        x = g.add(x, g.linear(h, ".attn_output"));

        x = g.add(x, swiglu(g, g.rms_norm(x, ".ffn_norm")));
    }

    g.begin_output();
    return g.logits(g.rms_norm(x, "output_norm"));
}

} // namespace backplane
