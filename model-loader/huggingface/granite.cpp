// Translates Granite 3 and 4, dense and with experts.
#include "decoder.hpp"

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
    decoder.set_experts(config["num_local_experts"], config["num_experts_per_tok"],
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

} // namespace

Architecture translate_granite(const JsonNode &config, const Keys &keys) {
    const Decoder decoder = granite_decoder(config, keys);
    return decoder.finish(with_adjacent_pairs(decoder, {}));
}

Architecture translate_granite_moe(const JsonNode &config, const Keys &keys) {
    return finish_granite_experts(config, keys, count_or(config["shared_intermediate_size"], 0));
}

// All of Granite 4 has this type, including the models that have neither experts nor Mamba-2.
Architecture translate_granite4(const JsonNode &config, const Keys &keys) {
    constexpr std::string_view advice =
        "layers of Mamba-2 do not run; take a Granite 4 without the H in its name";
    if (!config["layer_types"]) {
        throw config["layer_types"].must_be(fmt::format("given, since {}", advice));
    }
    for (const JsonNode &type : layer_types(config)) {
        if (!attends_fully(type, "linear_attention")) {
            throw type.unsupported(advice);
        }
    }
    keys.set("rope.scaling.finetuned", config["position_embedding_type"].text_or("") == "rope");
    const uint32_t shared_width = config["shared_intermediate_size"].size_or(1024);
    if (count_or(config["num_local_experts"], 8) != 0) {
        return finish_granite_experts(config, keys, shared_width);
    }
    const Decoder decoder = granite_decoder(config, keys);
    keys.set("feed_forward_length", shared_width);
    return decoder.finish(with_adjacent_pairs(
        decoder, {
                     {"layers.*.shared_mlp.input_linear", "blk.*.ffn_gate", half_of_rows(0)},
                     {"layers.*.shared_mlp.input_linear", "blk.*.ffn_up", half_of_rows(1)},
                     {"layers.*.shared_mlp.output_linear", "blk.*.ffn_down"},
                 }));
}

} // namespace backplane::huggingface
