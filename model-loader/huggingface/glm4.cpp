// Translates GLM-4, whose heads transformers pairs for RoPE as GGUF does.
#include "decoder.hpp"

namespace backplane::huggingface {

Architecture translate_glm4(const JsonNode &config, const Keys &keys) {
    const Decoder decoder(config, keys,
                          {.context = 131072,
                           .kv_heads = 2,
                           .head_size = 128,
                           .epsilon = 1.5625e-7,
                           .rotated_share = 0.5});
    return decoder.finish({
        {"layers.*.post_self_attn_layernorm", "blk.*.post_attention_norm"},
        {"layers.*.mlp.gate_up_proj", "blk.*.ffn_up"},
        {"layers.*.post_mlp_layernorm", "blk.*.post_ffw_norm"},
    });
}

} // namespace backplane::huggingface
