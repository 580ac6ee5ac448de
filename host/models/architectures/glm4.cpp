// GLM-4 and GLM-Z1 of April 2025: RMS norm before and after each block, RoPE on half of each head,
// and joined matrices in the feed-forward network.
#include "architectures.hpp"

namespace backplane {

ValueId glm4(ModelBuilder &g) {
    // The files of the models that also see images have their heads reordered.
    const bool is_reordered = g.has_parameter("rope.dimension_sections");
    const Rope rope = model_rope(g, is_reordered ? BP_ROPE_HALVES : BP_ROPE_ADJACENT);

    ValueId x = g.embed(g.tensor("token_embd.weight")); // [T, D]
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);
        ValueId h = g.rms_norm(x, ".attn_norm");          // [T, D]
        h = g.needed_rows(attend(g, h, {.rope = &rope})); // [T, H*d]
        x = g.needed_rows(x);
        x = g.add(x, g.rms_norm(g.linear(h, ".attn_output"), ".post_attention_norm")); // [T, D]

        h = joined_gated_network(g, g.rms_norm(x, ".ffn_norm"), BP_ACTIVATION_SILU); // [T, D]
        x = g.add(x, g.rms_norm(h, ".post_ffw_norm"));                               // [T, D]
    }

    g.begin_output();
    return g.logits(g.rms_norm(x, "output_norm")); // [S, V]
}

} // namespace backplane
