// Phi-3 (Abdin et al., 2024), and Phi-4 after it: LLaMA with joined matrices, and with long RoPE or
// a sliding window.
#include "architectures.hpp"

namespace backplane {

ValueId phi3(ModelBuilder &g) {
    const Rope rope = model_rope(g, BP_ROPE_HALVES);

    ValueId x = g.embed(g.tensor("token_embd.weight")); // [T, D]
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);
        const AttentionShape shape = g.attention_shape();
        const uint32_t queries = shape.heads * shape.head_size;
        const uint32_t keys = shape.kv_heads * shape.head_size;

        ValueId h = g.rms_norm(x, ".attn_norm");                                 // [T, D]
        const ValueId q = rope(g, g.linear_part(h, ".attn_qkv", 0, queries));    // [T, H*d]
        const ValueId k = rope(g, g.linear_part(h, ".attn_qkv", queries, keys)); // [T, G*d]
        const ValueId v = g.linear_part(h, ".attn_qkv", queries + keys, keys);   // [T, G*d]
        h = g.needed_rows(g.self_attention(q, k, v, shape));                     // [T, H*d]
        x = g.needed_rows(x);
        x = g.add(x, g.linear(h, ".attn_output")); // [T, D]

        h = g.rms_norm(x, ".ffn_norm");                               // [T, D]
        x = g.add(x, joined_gated_network(g, h, BP_ACTIVATION_SILU)); // [T, D]
    }

    g.begin_output();
    return g.logits(g.rms_norm(x, "output_norm")); // [S, V]
}

} // namespace backplane
