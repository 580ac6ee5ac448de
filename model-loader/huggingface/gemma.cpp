// Translates Gemma 2, 3 and 4.
#include <algorithm>
#include <cmath>

#include "decoder.hpp"

namespace backplane::huggingface {
namespace {

// `own` has the defaults that differ between the generations.
Decoder gemma_decoder(const JsonNode &config, const Keys &keys, DecoderDefaults own) {
    // "vision" means only among the tokens of an image.
    if (keys.architecture == "gemma-embedding") {
        keys.set("attention.causal", false);
    } else if (const JsonNode both_ways = config["use_bidirectional_attention"];
               both_ways.is_string() ? both_ways.text() != "vision" : both_ways.flag_or(false)) {
        throw both_ways.unsupported("of Gemma's kinds, only gemma3_text attends both ways");
    }
    own.heads = 8;
    own.kv_heads = 4;
    own.head_size = 256;
    own.uses_gelu = true;
    own.ties_embeddings = true;
    return {config, keys, own};
}

std::function<bool(uint32_t)> all_but_every(uint32_t period) {
    return [=](uint32_t layer) { return (layer + 1) % period != 0; };
}

// A cap that is left out is the usual one, but one that is null is none.
float soft_cap(const JsonNode &config, std::string_view key, double usual) {
    return static_cast<float>(config[key].positive_number_or(config[key].is_null() ? 0 : usual));
}

void set_query_scale(const JsonNode &config, const Keys &keys) {
    const double divisor = std::sqrt(config["query_pre_attn_scalar"].positive_number_or(256));
    keys.set("attention.scale", static_cast<float>(1 / divisor));
}

std::vector<TensorRule> with_norm_rules(std::vector<TensorRule> rules) {
    rules.insert(rules.end(),
                 {
                     {"layers.*.post_attention_layernorm", "blk.*.post_attention_norm"},
                     {"layers.*.pre_feedforward_layernorm", "blk.*.ffn_norm"},
                     {"layers.*.post_feedforward_layernorm", "blk.*.post_ffw_norm"},
                 });
    return rules;
}

// Gemma 4's layers without a window have heads of their own, for which there are two spellings.
void set_global_heads(const JsonNode &config, const Keys &keys, const std::vector<bool> &slides,
                      Decoder &decoder) {
    keys.set("attention.key_length_swa", decoder.head_size);
    keys.set("attention.value_length_swa", decoder.head_size);
    keys.set("rope.dimension_count_swa", decoder.head_size);

    uint32_t global_heads = decoder.kv_heads;
    if (const JsonNode by_layer = config["per_layer_config"]) {
        for (const JsonNode &layer : by_layer.members()) {
            decoder.head_size = layer["head_dim"].size_or(decoder.head_size);
            global_heads = layer["num_key_value_heads"].size_or(global_heads);
        }
    } else {
        decoder.head_size = config["global_head_dim"].size_or(512);
        if (config["attention_k_eq_v"].flag_or(false)) {
            global_heads = config["num_global_key_value_heads"].size_or(global_heads);
        }
    }
    std::vector<int32_t> kv_heads;
    for (const bool is_local : slides) {
        kv_heads.push_back(static_cast<int32_t>(is_local ? decoder.kv_heads : global_heads));
    }
    keys.set("attention.head_count_kv", kv_heads);
}

Architecture gemma4(const JsonNode &config, const Keys &keys, DecoderDefaults own,
                    uint32_t layer_input_width) {
    own.rope_base = 1e6;
    own.has_heads_by_layer = true;
    Decoder decoder = gemma_decoder(config, keys, own);
    if (const JsonNode rope = config["rope_parameters"]["full_attention"]; !rope) {
        throw rope.must_be("the RoPE of the layers without a window");
    }
    std::vector<bool> slides = decoder.sliding_layers(all_but_every(6));
    slides.back() = false; // Transformers overrules layer_types here.
    decoder.set_window(slides);
    set_global_heads(config, keys, slides, decoder);
    translate_local_rope(config, keys, 10000);
    keys.set("final_logit_softcapping", soft_cap(config, "final_logit_softcapping", 0));
    keys.set("attention.shared_kv_layers", count_or(config["num_kv_shared_layers"], 0));
    keys.set("embedding_length_per_layer_input", layer_input_width);

    if (config["use_double_wide_mlp"].flag_or(false)) { // in the layers that share a cache
        const auto hidden = static_cast<int32_t>(config["intermediate_size"].size());
        const uint32_t sharing = count_or(config["num_kv_shared_layers"], 0);
        std::vector widths(decoder.layers - std::min(decoder.layers, sharing), hidden);
        widths.resize(decoder.layers, 2 * hidden);
        keys.set("feed_forward_length", widths);
    }
    if (config["enable_moe_block"].flag_or(false)) {
        set_experts(keys, config["num_experts"], config["top_k_experts"],
                    config["moe_intermediate_size"]);
    }
    return decoder.finish(with_norm_rules(with_query_key_norms({
        {"layers.*.layer_scalar", "blk.*.layer_output_scale.weight"},

        {"embed_tokens_per_layer", "per_layer_token_embd"},
        {"per_layer_model_projection", "per_layer_model_proj"},
        {"per_layer_projection_norm", "per_layer_proj_norm"},
        {"layers.*.per_layer_input_gate", "blk.*.inp_gate"},
        {"layers.*.per_layer_projection", "blk.*.proj"},
        {"layers.*.post_per_layer_input_norm", "blk.*.post_norm"},

        {"layers.*.router.proj", "blk.*.ffn_gate_inp"},
        {"layers.*.router.scale", "blk.*.ffn_gate_inp.scale"},
        {"layers.*.router.per_expert_scale", "blk.*.ffn_down_exps.scale"},
        {"layers.*.experts.gate_up_proj", "blk.*.ffn_gate_up_exps.weight"},
        {"layers.*.experts.down_proj", "blk.*.ffn_down_exps.weight"},
        {"layers.*.pre_feedforward_layernorm_2", "blk.*.pre_ffw_norm_2"},
        {"layers.*.post_feedforward_layernorm_1", "blk.*.post_ffw_norm_1"},
        {"layers.*.post_feedforward_layernorm_2", "blk.*.post_ffw_norm_2"},
    })));
}

} // namespace

Architecture translate_gemma2(const JsonNode &config, const Keys &keys) {
    const Decoder decoder = gemma_decoder(config, keys, {.context = 8192, .window = 4096});
    decoder.set_window(decoder.sliding_layers(all_but_every(2)));
    set_query_scale(config, keys);
    keys.set("attn_logit_softcapping", soft_cap(config, "attn_logit_softcapping", 50));
    keys.set("final_logit_softcapping", soft_cap(config, "final_logit_softcapping", 30));
    return with_shifted_norms(decoder.finish(with_norm_rules({})));
}

Architecture translate_gemma3(const JsonNode &config, const Keys &keys) {
    const Decoder decoder =
        gemma_decoder(config, keys, {.context = 131072, .window = 4096, .rope_base = 1e6});
    decoder.set_window(
        decoder.sliding_layers(all_but_every(config["sliding_window_pattern"].size_or(6))));
    translate_local_rope(config, keys, 10000);
    set_query_scale(config, keys);
    keys.set("final_logit_softcapping", soft_cap(config, "final_logit_softcapping", 0));
    return with_shifted_norms(decoder.finish(with_norm_rules(with_query_key_norms())));
}

Architecture translate_gemma4(const JsonNode &config, const Keys &keys) {
    return gemma4(config, keys, {.context = 131072, .window = 512},
                  count_or(config["hidden_size_per_layer_input"], 256));
}

// Its clusters of tokens only spare it some rows of its output matrix, all of which are used here.
Architecture translate_gemma4_assistant(const JsonNode &config, const Keys &keys) {
    Architecture architecture = gemma4(config, keys, {.context = 131072, .window = 512}, 0);
    architecture.unused_modules.emplace_back("masked_embedding.");
    architecture.add(
        {{"pre_projection", "nextn.pre_projection"}, {"post_projection", "nextn.post_projection"}});
    return architecture;
}

Architecture translate_gemma4_unified(const JsonNode &config, const Keys &keys) {
    return gemma4(config, keys, {.context = 262144, .window = 1024}, 0);
}

} // namespace backplane::huggingface
