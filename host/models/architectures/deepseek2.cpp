// DeepSeek V2 and V3 (DeepSeek-AI, 2024), Kimi K2 and GLM-4.7-Flash: multi-head latent attention,
// and small experts beside a shared one.
//
// All heads share a latent of L elements and a rotated key of r, and only those are cached. The
// matrix that would expand the latent to a head's plain key of n elements is applied to its query
// instead, and the one for its value to the result.
#include <cmath>

#include "architectures.hpp"
#include "tensor_views.hpp"
#include "yarn.hpp"

namespace backplane {
namespace {

// The norms inside attention have this epsilon, whatever the other norms have.
ValueId latent_norm(ModelBuilder &g, ValueId x, std::string_view gain) {
    return g.GraphBuilder::rms_norm(x, g.tensor(gain), 1e-6f);
}

ValueId by_heads(ModelBuilder &g, ValueId x, std::string_view matrices) {
    return g.head_matmul(x, g.add_weight(rounded_to_f16(g.stored(matrices))));
}

// Returns the weighted sum of the latents for each head: [T, H*L].
ValueId attend_to_latents(ModelBuilder &g, ValueId x, const Rope &rope, float sharpness) {
    const auto latent = g.parameter<uint32_t>("attention.kv_lora_rank");
    const auto plain = static_cast<uint32_t>(g.stored(".attn_k_b.weight").shape.at(0));
    const uint32_t rotated = rope.parameters.head_size;

    const bool is_factored = g.has(".attn_q_a.weight");
    const ValueId kv = g.linear_part(x, ".attn_kv_a_mqa", 0, latent);      // [T, L]
    const ValueId k = g.linear_part(x, ".attn_kv_a_mqa", latent, rotated); // [T, r]
    if (is_factored) {
        x = latent_norm(g, g.linear(x, ".attn_q_a"), ".attn_q_a_norm.weight");
    }
    const std::string_view name = is_factored ? ".attn_q_b" : ".attn_q";
    const ValueId q_plain = g.linear_ungrouped(x, name, {plain, rotated}, 0);   // [T, H*n]
    const ValueId q_rotated = g.linear_ungrouped(x, name, {plain, rotated}, 1); // [T, H*r]

    const LatentAttentionInputs inputs{.queries = by_heads(g, q_plain, ".attn_k_b.weight"),
                                       .latent = latent_norm(g, kv, ".attn_kv_a_norm.weight"),
                                       .rotated_queries = rope(g, q_rotated),
                                       .rotated_key = rope(g, k)};
    return g.latent_attention(inputs, g.latent_cache(latent + rotated),
                              sharpness / std::sqrt(static_cast<float>(plain + rotated)));
}

} // namespace

ValueId deepseek2(ModelBuilder &g) {
    if (g.parameter("attention.temperature_scale", 0.0f) != 0) {
        throw std::invalid_argument(
            "it has an attention.temperature_scale, which latent attention does not support");
    }
    Rope rope = model_rope(g, BP_ROPE_ADJACENT);
    rope.parameters.head_size = g.parameter<uint32_t>("rope.dimension_count");

    // With this key, which is a tenth of mscale_all_dim, YaRN scales the whole of each query and
    // key, and not just their rotated parts.
    const double weight = 10 * g.parameter("rope.scaling.yarn_log_multiplier", 0.0f);
    const double whole = yarn_scale(g.parameter("rope.scaling.factor", 1.0f), weight);
    if (weight != 0) {
        rope.parameters.scale = g.parameter("rope.scaling.attn_factor", 1.0f);
    }

    ValueId x = g.embed(g.tensor("token_embd.weight")); // [T, D]
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);
        ValueId h = g.rms_norm(x, ".attn_norm"); // [T, D]
        h = g.needed_rows(attend_to_latents(g, h, rope, static_cast<float>(whole * whole)));
        x = g.needed_rows(x);
        x = g.add(x, g.linear(by_heads(g, h, ".attn_v_b.weight"), ".attn_output")); // [T, D]

        x = add_swiglu(g, x, g.rms_norm(x, ".ffn_norm")); // [T, D]
    }

    g.begin_output();
    return g.logits(g.rms_norm(x, "output_norm")); // [S, V]
}

} // namespace backplane
