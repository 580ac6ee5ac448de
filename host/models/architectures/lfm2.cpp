// LFM2 (Liquid AI, 2025): most layers mix their tokens with a short convolution between two gates,
// and the others with attention on normalized queries and keys. The larger models have experts.
#include "architectures.hpp"

namespace backplane {
namespace {

ValueId short_convolution(ModelBuilder &g, ValueId x) {
    if (g.has(".shortconv.conv.bias")) {
        throw std::invalid_argument("its convolutions have biases, which are not supported");
    }
    const uint32_t width = g.width(x);
    const ValueId before = g.linear_part(x, ".shortconv.in_proj", 0, width);    // [T, D]
    const ValueId after = g.linear_part(x, ".shortconv.in_proj", width, width); // [T, D]
    ValueId h = g.linear_part(x, ".shortconv.in_proj", 2 * width, width);       // [T, D]

    const CacheId recent = g.state_cache(g.parameter<uint32_t>("shortconv.l_cache") - 1, width);
    const WeightId taps = g.float_tensor(".shortconv.conv.weight");
    h = g.causal_convolution(g.multiply(before, h), taps, recent, {}); // [T, D]
    return g.multiply(after, h);
}

} // namespace

ValueId lfm2(ModelBuilder &g) {
    const Rope rope = model_rope(g, BP_ROPE_HALVES);

    ValueId x = g.embed(g.tensor("token_embd.weight")); // [T, D]
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);
        const bool convolves = g.has(".shortconv.conv.weight");

        ValueId h = g.rms_norm(x, ".attn_norm"); // [T, D]
        h = convolves ? short_convolution(g, h) : attend(g, h, {.has_norms = true, .rope = &rope});
        h = g.needed_rows(h);
        x = g.needed_rows(x);
        x = g.add(x, g.linear(h, convolves ? ".shortconv.out_proj" : ".attn_output")); // [T, D]

        x = g.add(x, swiglu(g, g.rms_norm(x, ".ffn_norm"))); // [T, D]
    }

    g.begin_output();
    // The last norm is named as if it were the first, except in Ollama's files.
    x = g.rms_norm(x, g.has("output_norm.weight") ? "output_norm" : "token_embd_norm");
    return g.logits(x); // [S, V]
}

} // namespace backplane
