// Nemotron-H (NVIDIA, 2025), and Nemotron Nano 2 and Nemotron 3 after it: a layer is one block,
// which is Mamba-2, attention without positions, or a feed-forward network with a squared ReLU and
// no gate. In Nemotron 3 that network has experts, which the larger models run at a smaller width.
#include <fmt/core.h>

#include "architectures.hpp"

namespace backplane {
namespace {

constexpr uint32_t squared_relu = BP_ACTIVATION_SQUARED_RELU;

ValueId ungated_network(ModelBuilder &g, ValueId x, std::string_view suffix) {
    const ValueId up = g.linear(x, fmt::format(".ffn_up{}", suffix)); // [T, F]
    return g.linear(g.activation(up, squared_relu), fmt::format(".ffn_down{}", suffix));
}

ValueId ungated_experts(ModelBuilder &g, ValueId x) {
    const bool is_narrowed = g.has(".ffn_latent_down.weight");
    const ValueId scores = g.linear(x, ".ffn_gate_inp"); // [T, E]
    ValueId h = is_narrowed ? g.linear(x, ".ffn_latent_down") : x;
    const ValueId routing = choose_experts(g, scores);                  // [T, 2*K]
    h = g.activation(expert_linear(g, h, routing, "up"), squared_relu); // [T, K*F]
    h = mix_experts(g, h, routing);
    return is_narrowed ? g.linear(h, ".ffn_latent_up") : h; // [T, D]
}

} // namespace

ValueId nemotron_h(ModelBuilder &g) {
    ValueId x = g.embed(g.tensor("token_embd.weight")); // [T, D]
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);
        const bool is_recurrent = g.has(".ssm_in.weight");
        if (is_recurrent || g.has(".attn_output.weight")) {
            ValueId h = g.rms_norm(x, ".attn_norm"); // [T, D]
            h = g.needed_rows(is_recurrent ? mamba2(g, h) : attend(g, h, {}));
            x = g.needed_rows(x);
            x = g.add(x, g.linear(h, is_recurrent ? ".ssm_out" : ".attn_output")); // [T, D]
        } else {
            x = g.needed_rows(x);
            const ValueId h = g.rms_norm(x, ".attn_norm");                       // [T, D]
            x = g.add(x, ungated_network(g, h, has_experts(g) ? "_shexp" : "")); // [T, D]
            x = has_experts(g) ? g.add(x, ungated_experts(g, h)) : x;
        }
    }

    g.begin_output();
    return g.logits(g.rms_norm(x, "output_norm")); // [S, V]
}

} // namespace backplane
