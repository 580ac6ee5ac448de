// Granite 3 and 4 (Granite Team, 2024), dense or with experts: LLaMA with constant factors on the
// embeddings, the scores of attention, the output of each block, and the logits. In the H models,
// most layers have Mamba-2 in the place of attention.
//
// Only norms read the residual stream. So x is that stream divided by the blocks' factor, and the
// norms' epsilon is divided by its square. Each block is then added as it is, in the same phase as
// its last matmul.
#include <fmt/core.h>

#include "architectures.hpp"

namespace backplane {
namespace {

float granite_factor(const ModelBuilder &g, std::string_view key) {
    const auto factor = g.parameter<float>(key);
    if (!(factor > 0)) {
        throw std::invalid_argument(fmt::format("its {} is {}, and must be above 0", key, factor));
    }
    return factor;
}

} // namespace

ValueId granite(ModelBuilder &g) {
    const bool has_rope = g.parameter("rope.scaling.finetuned", true); // GGUF's name for it
    const Rope rope = has_rope ? model_rope(g, BP_ROPE_ADJACENT) : Rope{};
    const float block_factor = granite_factor(g, "residual_scale");
    const float epsilon =
        g.parameter<float>("attention.layer_norm_rms_epsilon") / (block_factor * block_factor);
    const auto norm = [&](ValueId x, WeightId gain) {
        return g.GraphBuilder::rms_norm(x, gain, epsilon);
    };

    ValueId x = g.embed(g.tensor("token_embd.weight")); // [T, D]
    x = g.scale(x, granite_factor(g, "embedding_scale") / block_factor);
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);
        const bool is_recurrent = g.has(".ssm_in.weight");

        ValueId h = norm(x, g.tensor(".attn_norm.weight")); // [T, D]
        h = is_recurrent ? mamba2(g, h) : attend(g, h, {.rope = has_rope ? &rope : nullptr});
        h = g.needed_rows(h);
        x = g.needed_rows(x);
        x = g.add(x, g.linear(h, is_recurrent ? ".ssm_out" : ".attn_output")); // [T, D]

        x = add_swiglu(g, x, norm(x, g.tensor(".ffn_norm.weight"))); // [T, D]
    }

    g.begin_output();
    std::vector<float> gains = g.floats("output_norm.weight", g.width(x));
    const float divisor = granite_factor(g, "logit_scale");
    for (float &gain : gains) {
        gain /= divisor;
    }
    return g.logits(norm(x, g.add_vector("output_norm.weight", std::move(gains)))); // [S, V]
}

} // namespace backplane
