// Translates Qwen 2, 2.5 and 3, and the language model of Qwen3-VL.
#include <algorithm>

#include "decoder.hpp"
#include "tensor_views.hpp"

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
    set_experts(keys, config[config["num_experts"] ? "num_experts" : "num_local_experts"],
                config["num_experts_per_tok"], config["moe_intermediate_size"]);
    keys.set("expert_weights_norm", config["norm_topk_prob"].flag_or(false));
    return decoder.finish(with_expert_rules(with_query_key_norms()));
}

// Text gives all three of the model's axes the same position, so these matter only for images.
void set_rope_sections(const JsonNode &config, const Keys &keys, std::vector<int32_t> usual) {
    std::vector<int32_t> sections;
    for (const JsonNode &pairs : rope_of(config)["mrope_section"].members()) {
        sections.push_back(static_cast<int32_t>(pairs.integer(0, INT32_MAX)));
    }
    sections.resize(4);
    usual.resize(4);
    keys.set("rope.dimension_sections", sections[0] != 0 ? sections : usual);
}

Architecture translate_qwen3_vl(const JsonNode &config, const Keys &keys) {
    set_rope_sections(config, keys, {24, 20, 20});
    return Decoder(config, keys,
                   {.context = 128000, .kv_heads = 32, .head_size = 128, .rope_base = 5e5})
        .finish(with_query_key_norms());
}

// Its experts were published transposed, and transformers may save them either way.
Architecture translate_qwen3_vl_moe(const JsonNode &config, const Keys &keys) {
    const Decoder decoder(config, keys, {.context = 128000, .kv_heads = 16, .rope_base = 5e5});
    set_rope_sections(config, keys, {24, 20, 20});
    set_experts(keys, config[config["num_experts"] ? "num_experts" : "num_local_experts"],
                config["num_experts_per_tok"], config["moe_intermediate_size"]);
    std::vector<TensorRule> rules = with_expert_rules(with_query_key_norms());
    for (TensorRule &rule : rules) {
        if (rule.name.ends_with("experts.gate_up_proj") ||
            rule.name.ends_with("experts.down_proj")) {
            const bool is_down = rule.name.ends_with("down_proj");
            const uint64_t columns =
                config[is_down ? "moe_intermediate_size" : "hidden_size"].size();
            rule.rearrange = [columns, then = rule.rearrange](Tensor stored) {
                stored = stored.shape[0] == columns ? stored : transposed(stored);
                return then ? then(stored) : stored;
            };
        }
    }
    return decoder.finish(std::move(rules));
}

} // namespace backplane::huggingface
