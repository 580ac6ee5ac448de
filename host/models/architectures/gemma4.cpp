// Gemma 4: Gemma 3 with larger heads in its global layers, and with normalized values. The small
// models embed each token again for every layer, and their last layers read earlier layers' caches.
// The one with experts runs them beside the dense network.
#include <cmath>

#include "architectures.hpp"

namespace backplane {
namespace {

constexpr uint32_t gelu = BP_ACTIVATION_GELU_TANH;

float root(uint32_t width) {
    return std::sqrt(static_cast<float>(width));
}

// Returns a second embedding of each token for every layer: [tokens, layers * width].
ValueId embed_for_layers(ModelBuilder &g, ValueId x, uint32_t width) {
    const ValueId own = g.scale(g.embed(g.tensor("per_layer_token_embd.weight")), root(width));
    const ValueId projected = g.scale(g.linear(x, "per_layer_model_proj"), 1 / root(g.width(x)));
    return g.scale(g.add(own, g.rms_norm(projected, "per_layer_proj_norm")), 1 / root(2));
}

ValueId feed_forward(ModelBuilder &g, ValueId x) {
    const ValueId dense = gated_network(g, g.rms_norm(x, ".ffn_norm"), gelu); // [T, D]
    if (!has_experts(g)) {
        return dense;
    }
    const ValueId h = g.rms_norm(x, ".pre_ffw_norm_2"); // [T, D]
    ValueId scores = g.linear(g.rms_norm(x, g.tensor(".ffn_gate_inp.scale")), ".ffn_gate_inp");
    scores = g.scale(scores, 1 / root(g.width(x)));                                      // [T, E]
    const ValueId routing = choose_experts(g, scores, g.tensor(".ffn_down_exps.scale")); // [T, 2*K]
    const ValueId mixed = g.rms_norm(gated_experts(g, h, routing, gelu), ".post_ffw_norm_2");
    return g.add(mixed, g.rms_norm(dense, ".post_ffw_norm_1"));
}

} // namespace

ValueId gemma4(ModelBuilder &g) {
    const Rope ropes[] = {model_rope(g, BP_ROPE_HALVES), local_rope(g, BP_ROPE_HALVES)};
    const auto sharing_layers = g.parameter("attention.shared_kv_layers", 0U);
    const auto layer_width = g.parameter("embedding_length_per_layer_input", 0U);
    CacheId caches[2]; // the latest of a global layer, and of a local one

    ValueId x = g.embed(g.tensor("token_embd.weight")); // [T, D]
    x = g.scale(x, root(g.width(x)));
    const ValueId layer_inputs = layer_width != 0 ? embed_for_layers(g, x, layer_width) : ValueId{};
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);
        AttentionShape shape = g.attention_shape();
        shape.parameters.scale = 1;
        const Rope &rope = ropes[shape.is_local];
        CacheId &cache = caches[shape.is_local];

        ValueId h = g.rms_norm(x, ".attn_norm");                                       // [T, D]
        const ValueId q = rope(g, g.rms_norm(g.linear(h, ".attn_q"), ".attn_q_norm")); // [T, H*d]
        ValueId k;
        ValueId v;
        if (g.layer_count() - layer > sharing_layers) {
            k = g.linear(h, ".attn_k");                               // [T, G*d]
            v = g.has(".attn_v.weight") ? g.linear(h, ".attn_v") : k; // [T, G*d]
            v = g.rms_norm(v, g.add_vector("ones", std::vector(shape.head_size, 1.0f)));
            k = rope(g, g.rms_norm(k, ".attn_k_norm"));
            cache = g.attention_cache(shape);
        } else if (cache.index == BP_NONE) {
            throw std::invalid_argument("a layer shares a cache that no earlier layer fills");
        }
        h = g.needed_rows(g.attention(q, k, v, cache, shape.parameters)); // [T, H*d]
        x = g.needed_rows(x);
        x = g.add(x, g.rms_norm(g.linear(h, ".attn_output"), ".post_attention_norm")); // [T, D]

        x = g.add(x, g.rms_norm(feed_forward(g, x), ".post_ffw_norm")); // [T, D]

        if (layer_width != 0) {
            h = g.needed_rows(g.slice(layer_inputs, layer * layer_width, layer_width));
            h = g.gated_activation(g.linear(x, ".inp_gate"), h, gelu);    // [T, layer_width]
            x = g.add(x, g.rms_norm(g.linear(h, ".proj"), ".post_norm")); // [T, D]
        }
        if (g.has(".layer_output_scale.weight")) {
            x = g.scale(x, g.floats(".layer_output_scale.weight", 1)[0]);
        }
    }

    g.begin_output();
    x = g.rms_norm(x, "output_norm");
    return g.logits(x, g.parameter("final_logit_softcapping", 0.0f)); // [S, V]
}

} // namespace backplane
