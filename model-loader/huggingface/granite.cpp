// Translates Granite 3 and 4, dense, with experts, and with Mamba-2.
#include <algorithm>

#include "decoder.hpp"
#include "mamba2.hpp"

namespace backplane::huggingface {
namespace {

Decoder granite_decoder(const JsonNode &config, const Keys &keys) {
    constexpr std::pair<std::string_view, std::string_view> factors[] = {
        {"attention_multiplier", "attention.scale"},
        {"embedding_multiplier", "embedding_scale"},
        {"residual_multiplier", "residual_scale"},
        {"logits_scaling", "logit_scale"},
    };
    for (const auto &[name, key] : factors) {
        keys.set(key, static_cast<float>(config[name].positive_number_or(1)));
    }
    return {config, keys, {.context = 2048}};
}

// Beside the experts there may be a network that all tokens use, which is `shared_width` wide.
Architecture finish_granite_experts(const JsonNode &config, const Keys &keys,
                                    uint32_t shared_width) {
    const Decoder decoder = granite_decoder(config, keys);
    set_experts(keys, config["num_local_experts"], config["num_experts_per_tok"],
                config["intermediate_size"]);
    keys.set("expert_shared_feed_forward_length", shared_width);
    return decoder.finish(with_adjacent_pairs(
        decoder,
        {
            {"layers.*.block_sparse_moe.router.layer", "blk.*.ffn_gate_inp"},
            {"layers.*.block_sparse_moe.input_linear", "blk.*.ffn_gate_exps", half_of_rows(0)},
            {"layers.*.block_sparse_moe.input_linear", "blk.*.ffn_up_exps", half_of_rows(1)},
            {"layers.*.block_sparse_moe.output_linear", "blk.*.ffn_down_exps"},
            {"layers.*.shared_mlp.input_linear", "blk.*.ffn_gate_shexp", half_of_rows(0)},
            {"layers.*.shared_mlp.input_linear", "blk.*.ffn_up_shexp", half_of_rows(1)},
            {"layers.*.shared_mlp.output_linear", "blk.*.ffn_down_shexp"},
        }));
}

Architecture finish_dense_granite4(const JsonNode &config, const Keys &keys, uint32_t width) {
    const Decoder decoder = granite_decoder(config, keys);
    keys.set("feed_forward_length", width);
    return decoder.finish(with_adjacent_pairs(
        decoder, {
                     {"layers.*.shared_mlp.input_linear", "blk.*.ffn_gate", half_of_rows(0)},
                     {"layers.*.shared_mlp.input_linear", "blk.*.ffn_up", half_of_rows(1)},
                     {"layers.*.shared_mlp.output_linear", "blk.*.ffn_down"},
                 }));
}

// Without layer_types, every layer has Mamba-2.
std::vector<bool> attending_granite_layers(const JsonNode &config) {
    std::vector<bool> attends;
    for (const JsonNode &type : layer_types(config)) {
        attends.push_back(attends_fully(type, "linear_attention"));
    }
    attends.resize(config["num_hidden_layers"].size());
    return attends;
}

std::vector<TensorRule> translate_granite_mamba2(const JsonNode &config, const Keys &keys) {
    const auto kv_heads = keys.get<int32_t>("attention.head_count_kv");
    std::vector<int32_t> counts; // GGUF marks a recurrent layer as one without heads.
    for (const bool attends : attending_granite_layers(config)) {
        counts.push_back(attends ? kv_heads : 0);
    }
    keys.set("attention.head_count_kv", counts);

    const uint32_t heads = config["mamba_n_heads"].size_or(128);
    const uint32_t inner = config["mamba_expand"].size_or(2) * config["hidden_size"].size();
    if (inner % heads != 0) {
        throw config["mamba_n_heads"].must_be("a divisor of mamba_expand * hidden_size");
    }
    return translate_mamba2(keys,
                            {.heads = heads,
                             .head_size = inner / heads,
                             .groups = config["mamba_n_groups"].size_or(1),
                             .state_size = config["mamba_d_state"].size_or(256),
                             .taps = config["mamba_d_conv"].size_or(4)},
                            config["time_step_limit"], "layers.*.mamba");
}

} // namespace

Architecture translate_granite(const JsonNode &config, const Keys &keys) {
    const Decoder decoder = granite_decoder(config, keys);
    return decoder.finish(with_adjacent_pairs(decoder, {}));
}

Architecture translate_granite_moe(const JsonNode &config, const Keys &keys) {
    return finish_granite_experts(config, keys, count_or(config["shared_intermediate_size"], 0));
}

// All of Granite 4 has this type, including the models that have neither experts nor Mamba-2.
std::string_view granite4_gguf_name(const JsonNode &config) {
    if (std::ranges::count(attending_granite_layers(config), false) != 0) {
        return "granitehybrid";
    }
    return count_or(config["num_local_experts"], 8) != 0 ? "granitemoe" : "granite";
}

Architecture translate_granite4(const JsonNode &config, const Keys &keys) {
    keys.set("rope.scaling.finetuned", config["position_embedding_type"].text_or("") == "rope");
    const uint32_t shared_width = config["shared_intermediate_size"].size_or(1024);
    Architecture architecture = count_or(config["num_local_experts"], 8) != 0
                                    ? finish_granite_experts(config, keys, shared_width)
                                    : finish_dense_granite4(config, keys, shared_width);
    if (keys.architecture == "granitehybrid") {
        architecture.add(translate_granite_mamba2(config, keys));
    }
    return architecture;
}

} // namespace backplane::huggingface
