// Translates Qwen 2, 2.5 and 3.
#include <algorithm>

#include "decoder.hpp"

namespace backplane::huggingface {
namespace {

void set_qwen_window(const JsonNode &config, const Decoder &decoder) {
    const JsonNode is_used = config["use_sliding_window"];
    const bool has_window = is_used.flag_or(false) && decoder.window() != 0;
    const std::vector<bool> slides = decoder.sliding_layers([&](uint32_t layer) {
        return has_window && layer >= count_or(config["max_window_layers"], 28);
    });
    if (std::ranges::count(slides, true) == 0) {
        return;
    }
    if (!is_used.flag_or(false)) {
        throw is_used.must_be("true, since layer_types gives some layers a window");
    }
    decoder.set_window(slides);
}

} // namespace

Architecture translate_qwen2(const JsonNode &config, const Keys &keys) {
    const Decoder decoder(config, keys, {.context = 32768, .kv_heads = 32, .window = 4096});
    set_qwen_window(config, decoder);
    return decoder.finish({});
}

Architecture translate_qwen3(const JsonNode &config, const Keys &keys) {
    const Decoder decoder(config, keys,
                          {.context = 32768, .kv_heads = 32, .head_size = 128, .window = 4096});
    set_qwen_window(config, decoder);
    return decoder.finish(with_query_key_norms());
}

Architecture translate_qwen3_moe(const JsonNode &config, const Keys &keys) {
    const Decoder decoder(config, keys, {.context = 32768, .kv_heads = 4, .window = 4096});
    if (config["use_sliding_window"].flag_or(false)) {
        decoder.set_window_everywhere();
    }
    decoder.set_experts(config[config["num_experts"] ? "num_experts" : "num_local_experts"],
                        config["num_experts_per_tok"], config["moe_intermediate_size"]);
    keys.set("expert_weights_norm", config["norm_topk_prob"].flag_or(false));
    return decoder.finish(with_expert_rules(with_query_key_norms()));
}

} // namespace backplane::huggingface
