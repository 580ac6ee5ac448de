// SmolLM3 (Bakouch et al., 2025): LLaMA in which every fourth layer is told no positions.
#include "architectures.hpp"

namespace backplane {

ValueId smollm3(ModelBuilder &g) {
    const Rope rope = model_rope(g, BP_ROPE_ADJACENT);

    ValueId x = g.embed(g.tensor("token_embd.weight"));
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);

        ValueId h = g.rms_norm(x, ".attn_norm");
        ValueId q = g.linear(h, ".attn_q");
        ValueId k = g.linear(h, ".attn_k");
        if (layer % 4 != 3) {
            q = rope(g, q);
            k = rope(g, k);
        }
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
