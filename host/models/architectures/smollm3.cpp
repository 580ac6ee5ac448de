// SmolLM3 (Bakouch et al., 2025): LLaMA in which every fourth layer is told no positions.
#include "architectures.hpp"

namespace backplane {

ValueId smollm3(ModelBuilder &g) {
    const Rope rope = model_rope(g, BP_ROPE_ADJACENT);

    ValueId x = g.embed(g.tensor("token_embd.weight")); // [T, D]
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);

        ValueId h = g.rms_norm(x, ".attn_norm"); // [T, D]
        ValueId q = g.linear(h, ".attn_q");      // [T, H*d]
        ValueId k = g.linear(h, ".attn_k");      // [T, G*d]
        if (layer % 4 != 3) {
            q = rope(g, q);
            k = rope(g, k);
        }
        const ValueId v = g.linear(h, ".attn_v");                          // [T, G*d]
        h = g.needed_rows(g.self_attention(q, k, v, g.attention_shape())); // [T, H*d]
        x = g.needed_rows(x);
        x = g.add(x, g.linear(h, ".attn_output")); // [T, D]

        x = g.add(x, swiglu(g, g.rms_norm(x, ".ffn_norm"))); // [T, D]
    }

    g.begin_output();
    return g.logits(g.rms_norm(x, "output_norm")); // [S, V]
}

} // namespace backplane
