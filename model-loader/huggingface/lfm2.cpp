// Translates LFM2, dense and with experts.
#include "decoder.hpp"

namespace backplane::huggingface {
namespace {

// GGUF marks a layer with a convolution as one without heads.
std::vector<int32_t> lfm2_kv_heads(const JsonNode &config, const Decoder &decoder) {
    const std::vector<JsonNode> types = layer_types(config);
    const JsonNode attending = config["full_attn_idxs"];
    const auto heads = static_cast<int32_t>(decoder.kv_heads);
    std::vector<int32_t> counts(decoder.layers, attending ? 0 : heads);
    for (const JsonNode &layer : attending.members()) {
        counts[layer.integer(0, decoder.layers - 1)] = heads;
    }
    for (size_t layer = 0; layer < types.size(); ++layer) {
        counts[layer] = attends_fully(types[layer], "conv") ? heads : 0;
    }
    return counts;
}

// The declared width is that of a network without a gate, unless the file says otherwise.
uint32_t lfm2_hidden_width(const JsonNode &config) {
    const uint32_t declared =
        config["block_ff_dim"].size_or(config["intermediate_size"].size_or(12288));
    if (!config["block_auto_adjust_ff_dim"].flag_or(true)) {
        return declared;
    }
    const uint32_t gated = 2 * declared / 3;
    const JsonNode factor = config["block_ffn_dim_multiplier"];
    if (factor.is_null()) {
        return gated;
    }
    const auto scaled = static_cast<uint32_t>(gated * (factor ? factor.number(0, 100) : 1));
    const uint32_t step = config["block_multiple_of"].size_or(256);
    return (scaled + step - 1) / step * step;
}

} // namespace

Architecture translate_lfm2(const JsonNode &config, const Keys &keys) {
    const Decoder decoder(config, keys,
                          {.context = 128000,
                           .kv_heads = 8,
                           .rope_base = 1e6,
                           .ties_embeddings = config["tie_embedding"].flag_or(true)});
    config["conv_bias"].require_default(false);
    keys.set("feed_forward_length", lfm2_hidden_width(config));
    keys.set("attention.head_count_kv", lfm2_kv_heads(config, decoder));
    keys.set("attention.layer_norm_rms_epsilon",
             static_cast<float>(config["norm_eps"].positive_number_or(1e-5)));
    keys.set("shortconv.l_cache", config["conv_L_cache"].size_or(3));
    return decoder.finish({
        {"layers.*.operator_norm", "blk.*.attn_norm"},
        {"layers.*.conv.in_proj", "blk.*.shortconv.in_proj"},
        {"layers.*.conv.conv", "blk.*.shortconv.conv", taps_as_matrix},
        {"layers.*.conv.out_proj", "blk.*.shortconv.out_proj"},
        {"layers.*.self_attn.q_layernorm", "blk.*.attn_q_norm"},
        {"layers.*.self_attn.k_layernorm", "blk.*.attn_k_norm"},
        {"layers.*.self_attn.out_proj", "blk.*.attn_output"},
        {"layers.*.ffn_norm", "blk.*.ffn_norm"},
        {"layers.*.feed_forward.w1", "blk.*.ffn_gate"},
        {"layers.*.feed_forward.w3", "blk.*.ffn_up"},
        {"layers.*.feed_forward.w2", "blk.*.ffn_down"},
        {"embedding_norm", "token_embd_norm"},
    });
}

Architecture translate_lfm2_moe(const JsonNode &config, const Keys &keys) {
    Architecture architecture = translate_lfm2(config, keys);
    keys.set("feed_forward_length", config["intermediate_size"].size_or(7168));
    keys.set("leading_dense_block_count", count_or(config["num_dense_layers"], 2));
    set_experts(keys, config["num_experts"], config["num_experts_per_tok"],
                config["moe_intermediate_size"]);
    set_sigmoid_routing(config, keys);
    architecture.add({
        {"layers.*.feed_forward.gate", "blk.*.ffn_gate_inp"},
        {"layers.*.feed_forward.expert_bias", "blk.*.exp_probs_b.bias"},
        {"layers.*.feed_forward.experts.*.w1", "blk.*.ffn_gate_exps"},
        {"layers.*.feed_forward.experts.*.w3", "blk.*.ffn_up_exps"},
        {"layers.*.feed_forward.experts.*.w2", "blk.*.ffn_down_exps"},
        {"layers.*.feed_forward.experts.gate_up_proj", "blk.*.ffn_gate_exps.weight",
         half_of_rows(0)},
        {"layers.*.feed_forward.experts.gate_up_proj", "blk.*.ffn_up_exps.weight", half_of_rows(1)},
        {"layers.*.feed_forward.experts.down_proj", "blk.*.ffn_down_exps.weight"},
    });
    return architecture;
}

} // namespace backplane::huggingface
