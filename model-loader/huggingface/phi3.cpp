// Phi-3, Phi-3.5 and Phi-4.
#include "decoder.hpp"

namespace backplane::huggingface {

Architecture translate_phi3(const JsonNode &config, const Keys &keys) {
    const Decoder decoder(
        config, keys,
        {.context = 4096, .original_context = 4096, .epsilon = 1e-5, .rotated_share = 1});
    keys.set("attention.sliding_window", decoder.window());
    return decoder.finish({
        {"layers.*.self_attn.qkv_proj", "blk.*.attn_qkv"},
        {"layers.*.mlp.gate_up_proj", "blk.*.ffn_up"},
    });
}

} // namespace backplane::huggingface
