// Qwen3-Next and Qwen 3.5, dense and with experts: three recurrent layers of the gated delta rule
// (Yang, Kautz and Hatamizadeh, 2024) to each layer of attention, whose output is gated (Qiu et
// al., 2025).
#include "architectures.hpp"

namespace backplane {
namespace {

constexpr uint32_t silu = BP_ACTIVATION_SILU;

// Qwen3-Next has one matrix for the strengths and the steps. Its rows are those of the first key
// head's values in both, then those of the second's, and so on.
ValueId for_each_value_head(ModelBuilder &g, ValueId x, std::string_view name, uint32_t turn) {
    if (!g.has(".ssm_ba.weight")) {
        return g.linear(x, name);
    }
    const uint32_t key_heads = std::max(g.parameter<uint32_t>("ssm.group_count"), 1U);
    return g.linear_alternate(x, ".ssm_ba", g.parameter<uint32_t>("ssm.time_step_rank") / key_heads,
                              turn);
}

} // namespace

ValueId gated_attention(ModelBuilder &g, ValueId x, const Rope &rope, ValueId blocks) {
    AttentionShape shape = g.attention_shape();
    shape.parameters.blocks = blocks;
    // The matrix holds each query head, and then its gate.
    ValueId q = g.linear_alternate(x, ".attn_q", shape.head_size, 0);          // [T, H*d]
    const ValueId gate = g.linear_alternate(x, ".attn_q", shape.head_size, 1); // [T, H*d]
    q = rope(g, g.rms_norm(q, ".attn_q_norm"));
    const ValueId k = rope(g, g.rms_norm(g.linear(x, ".attn_k"), ".attn_k_norm")); // [T, G*d]
    const ValueId v = g.linear(x, ".attn_v");                                      // [T, G*d]
    return g.gated_activation(gate, g.self_attention(q, k, v, shape), BP_ACTIVATION_SIGMOID);
}

// The queries and keys have Hk heads of size dk here, and the values Hv heads of size dv.
ValueId gated_delta_net(ModelBuilder &g, ValueId x) {
    ValueId qkv = g.linear(x, ".attn_qkv");                              // [T, 2*Hk*dk + Hv*dv]
    const ValueId gate = g.linear(x, ".attn_gate");                      // [T, Hv*dv]
    const ValueId steps = for_each_value_head(g, x, ".ssm_alpha", 1);    // [T, Hv]
    const ValueId strengths = for_each_value_head(g, x, ".ssm_beta", 0); // [T, Hv]

    const auto taps = g.parameter<uint32_t>("ssm.conv_kernel");
    const CacheId recent = g.state_cache(taps - 1, g.width(qkv));
    qkv = g.causal_convolution(qkv, g.float_tensor(".ssm_conv1d.weight"), recent, {silu});

    const uint32_t heads = g.width(steps);
    const auto key_size = g.parameter<uint32_t>("ssm.state_size");
    const CacheId memory = g.state_cache(heads, key_size * (g.width(gate) / heads));
    const auto is_tiled = g.parameter<bool>("ssm.v_head_reordered");
    const ValueId recalled = // [T, Hv*dv]
        g.gated_delta_rule(qkv, steps, strengths, memory,
                           {.key_heads = g.parameter<uint32_t>("ssm.group_count"),
                            .key_size = key_size,
                            .order = is_tiled ? BP_HEADS_TILED : BP_HEADS_GROUPED,
                            .epsilon = 1e-6f,
                            .decay_rates = g.tensor(".ssm_a"),
                            .step_biases = g.tensor(".ssm_dt.bias")});
    return g.gated_activation(
        gate, g.rms_norm(recalled, ".ssm_norm"),
        g.parameter("ssm.sigmoid_gate", false) ? uint32_t{BP_ACTIVATION_SIGMOID} : silu);
}

ValueId experts_with_gated_shared(ModelBuilder &g, ValueId x) {
    const ValueId scores = g.linear(x, ".ffn_gate_inp"); // [T, E]
    const ValueId gate = g.activation(g.linear(x, ".ffn_gate_inp_shexp"), BP_ACTIVATION_SIGMOID);
    const ValueId shared = g.scale_rows(gated_network(g, x, silu, "_shexp"), gate); // [T, D]
    return g.add(shared, gated_experts(g, x, choose_experts(g, scores), silu));
}

ValueId qwen35(ModelBuilder &g) {
    const Rope rope = model_rope(g, BP_ROPE_HALVES);

    ValueId x = g.embed(g.tensor("token_embd.weight")); // [T, D]
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);
        const bool is_recurrent = g.has(".ssm_a");

        ValueId h = g.rms_norm(x, ".attn_norm"); // [T, D]
        h = g.needed_rows(is_recurrent ? gated_delta_net(g, h) : gated_attention(g, h, rope));
        x = g.needed_rows(x);
        x = g.add(x, g.linear(h, is_recurrent ? ".ssm_out" : ".attn_output")); // [T, D]

        h = g.rms_norm(x, ".post_attention_norm"); // [T, D]
        x = g.add(x, has_experts(g) ? experts_with_gated_shared(g, h)
                                    : gated_network(g, h, silu)); // [T, D]
    }

    g.begin_output();
    return g.logits(g.rms_norm(x, "output_norm")); // [S, V]
}

} // namespace backplane
