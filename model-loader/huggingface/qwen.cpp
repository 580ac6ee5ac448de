// Qwen 2, 2.5 and 3.
#include "decoder.hpp"

namespace backplane::huggingface {
namespace {

std::vector<TensorRule> head_norms() {
    return {
        {"layers.*.self_attn.q_norm", "blk.*.attn_q_norm"},
        {"layers.*.self_attn.k_norm", "blk.*.attn_k_norm"},
    };
}

void set_window_from(uint32_t first_layer, const JsonNode &config, const Decoder &decoder) {
    if (config["use_sliding_window"].flag_or(false)) {
        decoder.set_window(config["sliding_window"].size_or(0),
                           [=](uint32_t layer) { return layer >= first_layer; });
    }
}

} // namespace

Architecture translate_qwen2(const JsonNode &config, const Keys &keys) {
    const Decoder decoder(config, keys, {.context = 32768});
    set_window_from(count_or(config["max_window_layers"], 28), config, decoder);
    return decoder.finish({});
}

Architecture translate_qwen3(const JsonNode &config, const Keys &keys) {
    const Decoder decoder(config, keys, {.context = 32768, .head_size = 128});
    set_window_from(count_or(config["max_window_layers"], 28), config, decoder);
    return decoder.finish(head_norms());
}

Architecture translate_qwen3_moe(const JsonNode &config, const Keys &keys) {
    const Decoder decoder(config, keys, {.context = 32768, .kv_heads = 4});
    set_window_from(0, config, decoder);
    decoder.set_experts(config[config["num_experts"] ? "num_experts" : "num_local_experts"],
                        config["num_experts_per_tok"], config["moe_intermediate_size"]);
    keys.set("expert_weights_norm", config["norm_topk_prob"].flag_or(false));
    return decoder.finish(with_expert_rules(head_norms()));
}

} // namespace backplane::huggingface
