// Translates OLMo 2 and 3.
#include "decoder.hpp"

namespace backplane::huggingface {
namespace {

Architecture finish_olmo(const Decoder &decoder) {
    return decoder.finish(with_query_key_norms({
        {"layers.*.post_attention_layernorm", "blk.*.post_attention_norm"},
        {"layers.*.post_feedforward_layernorm", "blk.*.post_ffw_norm"},
    }));
}

} // namespace

Architecture translate_olmo2(const JsonNode &config, const Keys &keys) {
    return finish_olmo(Decoder(config, keys, {.context = 2048, .epsilon = 1e-5}));
}

Architecture translate_olmo3(const JsonNode &config, const Keys &keys) {
    constexpr double base = 500000;
    const Decoder decoder(config, keys,
                          {.context = 2048, .window = 4096, .epsilon = 1e-5, .rope_base = base});
    decoder.set_window(decoder.sliding_layers([](uint32_t layer) { return layer % 4 != 3; }));
    translate_local_rope(config, keys, base);
    return finish_olmo(decoder);
}

} // namespace backplane::huggingface
