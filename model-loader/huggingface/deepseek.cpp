// Translates DeepSeek V2 and V3, and the models that took over their experts: Kimi K2 and
// GLM-4.7-Flash, which have their latent attention too, and GLM-4.5 to 4.7.
#include <algorithm>

#include "decoder.hpp"
#include "expert_gating.hpp"
#include "tensor_views.hpp"
#include "yarn.hpp"

namespace backplane::huggingface {
namespace {

uint32_t count_dense_layers(const JsonNode &config, uint32_t usual) {
    const std::vector<JsonNode> types = config["mlp_layer_types"].members();
    const auto sparse = std::ranges::find(types, "sparse", &JsonNode::text);
    return types.empty() ? count_or(config["first_k_dense_replace"], usual)
                         : static_cast<uint32_t>(sparse - types.begin());
}

// `dense_layers` and `shared_experts` are the family's defaults.
Architecture finish_with_shared_experts(const JsonNode &config, const Keys &keys,
                                        const Decoder &decoder, uint32_t dense_layers,
                                        uint32_t shared_experts, std::vector<TensorRule> rules) {
    set_experts(keys, config["n_routed_experts"], config["num_experts_per_tok"],
                config["moe_intermediate_size"]);
    keys.set("expert_shared_count", count_or(config["n_shared_experts"], shared_experts));
    keys.set("leading_dense_block_count", count_dense_layers(config, dense_layers));
    Architecture architecture = decoder.finish(with_expert_rules(std::move(rules)));
    architecture.add({
        {"layers.*.mlp.gate.e_score_correction_bias", "blk.*.exp_probs_b.bias"},
        {"layers.*.mlp.shared_experts.gate_proj", "blk.*.ffn_gate_shexp"},
        {"layers.*.mlp.shared_experts.up_proj", "blk.*.ffn_up_shexp"},
        {"layers.*.mlp.shared_experts.down_proj", "blk.*.ffn_down_shexp"},
    });
    architecture.first_drafting_layer = decoder.layers;
    return architecture;
}

// With mscale_all_dim, GGUF's attn_factor is all that multiplies the rotated elements, and not a
// factor beside YaRN's own.
void set_whole_head_scale(const JsonNode &rope, const Keys &keys) {
    const JsonNode weight = rope["mscale_all_dim"];
    if (!weight || weight.number(0, 1000) == 0 || !keys.has("rope.scaling.factor")) {
        return;
    }
    keys.set("rope.scaling.yarn_log_multiplier", static_cast<float>(weight.number(0, 1000) / 10));
    if (keys.get<std::string>("rope.scaling.type") == "yarn") {
        constexpr std::string_view key = "rope.scaling.attn_factor";
        const double own = yarn_scale(keys.get<float>("rope.scaling.factor"));
        keys.set(key, static_cast<float>(own * (keys.has(key) ? keys.get<float>(key) : 1)));
    }
}

struct LatentDefaults {
    uint32_t context;
    double epsilon = 1e-6;
    uint32_t query_rank = 1536;
    uint32_t plain_size = 128; // of a query or key, without its rotated elements
    uint32_t value_size = 128;
    uint32_t dense_layers = 0;
    uint32_t shared_experts = 1;
};

Architecture translate_latent_model(const JsonNode &config, const Keys &keys,
                                    const LatentDefaults &defaults) {
    config["rope_interleave"].require_default(true);
    const uint32_t latent = config["kv_lora_rank"].size_or(512);
    const uint32_t plain = config["qk_nope_head_dim"].size_or(defaults.plain_size);
    const uint32_t rotated = config["qk_rope_head_dim"].size_or(64);
    Decoder decoder(
        config, keys,
        {.context = defaults.context, .head_size = rotated, .epsilon = defaults.epsilon});
    decoder.head_size = rotated;

    const auto split = [=, heads = decoder.heads](auto matrices_of) {
        return [=](const Tensor &joined) { return matrices_of(joined, heads, plain); };
    };
    Architecture architecture = finish_with_shared_experts(
        config, keys, decoder, defaults.dense_layers, defaults.shared_experts,
        {
            {"layers.*.self_attn.q_a_proj", "blk.*.attn_q_a"},
            {"layers.*.self_attn.q_a_layernorm", "blk.*.attn_q_a_norm"},
            {"layers.*.self_attn.q_b_proj", "blk.*.attn_q_b"},
            {"layers.*.self_attn.kv_a_proj_with_mqa", "blk.*.attn_kv_a_mqa"},
            {"layers.*.self_attn.kv_a_layernorm", "blk.*.attn_kv_a_norm"},
            {"layers.*.self_attn.kv_b_proj", "blk.*.attn_k_b", split(latent_key_matrices)},
            {"layers.*.self_attn.kv_b_proj", "blk.*.attn_v_b", split(latent_value_matrices)},
        });

    // GGUF describes the cache as one head, which is the latent and the rotated key.
    keys.set("attention.head_count_kv", 1U);
    keys.set("attention.key_length", latent + rotated);
    keys.set("attention.value_length", latent);
    keys.set("attention.kv_lora_rank", latent);
    keys.set("attention.key_length_mla", plain + rotated);
    keys.set("attention.value_length_mla", config["v_head_dim"].size_or(defaults.value_size));
    const JsonNode query_rank = config["q_lora_rank"];
    keys.set("attention.q_lora_rank",
             query_rank.is_null() ? 0 : count_or(query_rank, defaults.query_rank));
    set_whole_head_scale(rope_of(config), keys);
    return architecture;
}

} // namespace

Architecture translate_deepseek_v2(const JsonNode &config, const Keys &keys) {
    config["norm_topk_prob"].require_default(false);
    keys.set("expert_gating_func", softmax_gating);
    keys.set("expert_weights_scale",
             static_cast<float>(config["routed_scaling_factor"].positive_number_or(1)));
    const std::string method = config["topk_method"].text_or("greedy");
    if (method != "greedy" && method != "group_limited_greedy") {
        throw config["topk_method"].unsupported(
            "the methods known are greedy and group_limited_greedy");
    }
    keys.set("expert_group_count", method == "greedy" ? 1 : config["n_group"].size());
    keys.set("expert_group_used_count", method == "greedy" ? 1 : config["topk_group"].size());
    return translate_latent_model(config, keys, {.context = 2048, .shared_experts = 2});
}

Architecture translate_deepseek_v3(const JsonNode &config, const Keys &keys) {
    set_sigmoid_routing(config, keys, {.scale = 2.5, .groups = 8, .chosen_groups = 4});
    return translate_latent_model(config, keys, {.context = 4096, .dense_layers = 3});
}

Architecture translate_glm4_moe_lite(const JsonNode &config, const Keys &keys) {
    set_sigmoid_routing(config, keys, {.scale = 1.8});
    return translate_latent_model(config, keys,
                                  {.context = 202752,
                                   .epsilon = 1e-5,
                                   .query_rank = 768,
                                   .plain_size = 192,
                                   .value_size = 256,
                                   .dense_layers = 1});
}

Architecture translate_glm4_moe(const JsonNode &config, const Keys &keys) {
    set_sigmoid_routing(config, keys);
    const Decoder decoder(
        config, keys, {.context = 131072, .kv_heads = 8, .epsilon = 1e-5, .rotated_share = 0.5});
    return finish_with_shared_experts(
        config, keys, decoder, 1, 1,
        with_query_key_norms({{"layers.*.post_attention_layernorm", "blk.*.post_attention_norm"}}));
}

} // namespace backplane::huggingface
