// Translates Llama and its closest relatives: Mistral, Ministral, Mixtral, MiniMax M2, SmolLM3,
// Phi-3 and Phi-4.
#include <algorithm>

#include "decoder.hpp"

namespace backplane::huggingface {
namespace {

Architecture finish(const Decoder &decoder, std::vector<TensorRule> rules = {}) {
    return decoder.finish(with_adjacent_pairs(decoder, std::move(rules)));
}

std::vector<TensorRule> with_mixtral_experts(const JsonNode &config, const Keys &keys,
                                             std::vector<TensorRule> rules) {
    set_experts(keys, config["num_local_experts"], config["num_experts_per_tok"],
                config["intermediate_size"]);
    rules.insert(rules.end(), {
                                  {"layers.*.block_sparse_moe.gate", "blk.*.ffn_gate_inp"},
                                  {"layers.*.block_sparse_moe.experts.*.w1", "blk.*.ffn_gate_exps"},
                                  {"layers.*.block_sparse_moe.experts.*.w3", "blk.*.ffn_up_exps"},
                                  {"layers.*.block_sparse_moe.experts.*.w2", "blk.*.ffn_down_exps"},
                              });
    return with_expert_rules(std::move(rules));
}

} // namespace

Architecture translate_llama(const JsonNode &config, const Keys &keys) {
    return finish(Decoder(config, keys, {.context = 2048}));
}

Architecture translate_mistral(const JsonNode &config, const Keys &keys) {
    const Decoder decoder(config, keys, {.context = 131072, .kv_heads = 8, .window = 4096});
    if (config["layer_types"]) { // Transformers then runs the model as Ministral.
        decoder.set_window(decoder.sliding_layers({}));
    } else {
        decoder.set_window_everywhere();
    }
    return finish(decoder);
}

Architecture translate_ministral3(const JsonNode &config, const Keys &keys) {
    const Decoder decoder(config, keys,
                          {.context = 262144, .kv_heads = 8, .head_size = 128, .epsilon = 1e-5});
    decoder.set_window_everywhere();
    const JsonNode rope = rope_of(config);
    keys.set("attention.temperature_scale",
             static_cast<float>(rope["llama_4_scaling_beta"].number(0, 1000)));
    keys.set("rope.scaling.original_context_length",
             rope["original_max_position_embeddings"].size());
    return finish(decoder);
}

// This is a language model of either of those two types, with a tower for images.
Architecture translate_mistral3(const JsonNode &config, const Keys &keys) {
    const std::string type = config["model_type"].text_or("mistral");
    if (type != "mistral" && type != "ministral3") {
        throw config["model_type"].unsupported("the types known here are mistral and ministral3");
    }
    Architecture architecture =
        (type == "mistral" ? translate_mistral : translate_ministral3)(config, keys);
    architecture.ties_embeddings = true;
    return architecture;
}

Architecture translate_mixtral(const JsonNode &config, const Keys &keys) {
    const Decoder decoder(config, keys,
                          {.context = 131072, .kv_heads = 8, .epsilon = 1e-5, .rope_base = 1e6});
    decoder.set_window_everywhere();
    return finish(decoder, with_mixtral_experts(config, keys, {}));
}

Architecture translate_minimax_m2(const JsonNode &config, const Keys &keys) {
    const double head_size = config["head_dim"].size_or(128);
    const JsonNode rotated = config["rotary_dim"];
    // The half keeps the product of the share and the head's size from being rounded down.
    const double share = rotated ? (rotated.size() + 0.5) / head_size : 1;
    const Decoder decoder(config, keys,
                          {.context = 196608,
                           .kv_heads = 8,
                           .head_size = 128,
                           .rope_base = 5e6,
                           .rotated_share = share});
    set_sigmoid_routing(config, keys);
    return decoder.finish(with_mixtral_experts(
        config, keys,
        with_query_key_norms({
            {"layers.*.block_sparse_moe.e_score_correction_bias", "blk.*.exp_probs_b.bias"},
            {"layers.*.mlp.e_score_correction_bias", "blk.*.exp_probs_b.bias"},
        })));
}

Architecture translate_smollm3(const JsonNode &config, const Keys &keys) {
    const Decoder decoder(
        config, keys, {.context = 32768, .kv_heads = 4, .rope_base = 2e6, .ties_embeddings = true});
    const bool uses_window = config["use_sliding_window"].flag_or(false) && decoder.window() != 0;
    const std::vector<bool> slides =
        decoder.sliding_layers([=](uint32_t layer) { return uses_window && layer % 4 == 3; });
    if (std::ranges::count(slides, true) != 0) {
        decoder.set_window(slides);
    }

    constexpr std::string_view advice = "every fourth layer is without RoPE, and no other";
    const std::vector<JsonNode> rotates = config["no_rope_layers"].members();
    for (size_t layer = 0; layer < rotates.size(); ++layer) {
        if (rotates[layer].integer(0, 1) != (layer % 4 != 3)) {
            throw rotates[layer].unsupported(advice);
        }
    }
    if (const JsonNode period = config["no_rope_layer_interval"];
        rotates.empty() && period.size_or(4) != 4) {
        throw period.unsupported(advice);
    }
    return finish(decoder);
}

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
