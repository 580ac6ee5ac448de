// Translates gpt-oss, with experts in MXFP4 as published or in a float type.
#include "decoder.hpp"
#include "tensor_views.hpp"

namespace backplane::huggingface {
namespace {

// Experts of a float type have a row for each input.
Tensor by_outputs(Tensor experts) {
    return experts.type == BP_TYPE_MXFP4 ? experts : transposed(std::move(experts));
}

// The outputs of gate and up take turns.
Rearrange matrices(uint64_t turn) {
    return [=](Tensor joined) { return alternate_rows(by_outputs(std::move(joined)), 1, turn); };
}

Rearrange biases(uint64_t turn) {
    return [=](Tensor joined) { return alternate_columns(std::move(joined), turn); };
}

} // namespace

Architecture translate_gpt_oss(const JsonNode &config, const Keys &keys) {
    const Decoder decoder(config, keys,
                          {.context = 131072,
                           .kv_heads = 8,
                           .head_size = 64,
                           .window = 128,
                           .epsilon = 1e-5,
                           .rope_base = 150000});
    for (const auto &[key, usual] : {std::pair{"swiglu_limit", 7.0}, {"swiglu_alpha", 1.702}}) {
        if (config[key].positive_number_or(usual) != usual) {
            throw config[key].unsupported(fmt::format("these models run with {}", usual));
        }
    }
    if (!config["rope_scaling"] && !config["rope_parameters"]) {
        throw config["rope_scaling"].must_be("the settings of YaRN");
    }
    decoder.set_window(decoder.sliding_layers([](uint32_t layer) { return layer % 2 == 0; }));
    set_experts(keys, config["num_local_experts"], config["num_experts_per_tok"],
                config["intermediate_size"]);
    return decoder.finish({
        {"layers.*.self_attn.sinks", "blk.*.attn_sinks.weight"},
        {"layers.*.post_attention_layernorm", "blk.*.post_attention_norm"},
        {"layers.*.mlp.router", "blk.*.ffn_gate_inp"},
        {"layers.*.mlp.experts.gate_up_proj", "blk.*.ffn_gate_exps.weight", matrices(0)},
        {"layers.*.mlp.experts.gate_up_proj", "blk.*.ffn_up_exps.weight", matrices(1)},
        {"layers.*.mlp.experts.down_proj", "blk.*.ffn_down_exps.weight", by_outputs},
        {"layers.*.mlp.experts.gate_up_proj_bias", "blk.*.ffn_gate_exps.bias", biases(0)},
        {"layers.*.mlp.experts.gate_up_proj_bias", "blk.*.ffn_up_exps.bias", biases(1)},
        {"layers.*.mlp.experts.down_proj_bias", "blk.*.ffn_down_exps.bias", widened_to_f32},
    });
}

} // namespace backplane::huggingface
