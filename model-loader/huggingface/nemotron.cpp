// Translates Nemotron-H, Nemotron Nano 2 and Nemotron 3, in which each layer is one block.
#include <algorithm>

#include "decoder.hpp"
#include "mamba2.hpp"

namespace backplane::huggingface {
namespace {

// Returns a letter for each layer: M for Mamba-2, * for attention, - for a feed-forward network,
// and E for one with experts. Published files have this string, and transformers saves a list.
std::string nemotron_blocks(const JsonNode &config) {
    constexpr std::pair<std::string_view, char> letters[] = {
        {"linear_attention", 'M'}, {"mamba", 'M'}, {"full_attention", '*'},
        {"attention", '*'},        {"mlp", '-'},   {"moe", 'E'}};
    std::string blocks;
    for (const JsonNode &type :
         config[config["layers_block_type"] ? "layers_block_type" : "layer_types"].members()) {
        const auto *known = std::ranges::find_if(
            letters, [&](const auto &letter) { return letter.first == type.text(); });
        if (known == std::end(letters)) {
            throw type.unsupported(
                "the layers of this model are linear_attention, full_attention, mlp or moe");
        }
        blocks += known->second;
    }
    const JsonNode pattern = config["hybrid_override_pattern"];
    blocks = blocks.empty() ? pattern.text() : blocks;
    if (blocks.empty() || blocks.find_first_not_of("M*-E") != std::string::npos) {
        throw pattern.must_be("one of the letters M, *, - and E for each layer");
    }
    return blocks;
}

// GGUF tells the layers apart by which of their sizes are 0.
std::vector<int32_t> size_in_blocks(std::string_view blocks, char letter, uint32_t size) {
    std::vector<int32_t> sizes;
    for (const char block : blocks) {
        sizes.push_back(block == letter ? static_cast<int32_t>(size) : 0);
    }
    return sizes;
}

void require_activation(const JsonNode &activation, std::string_view usual) {
    if (activation.text_or(usual) != usual) {
        throw activation.unsupported(fmt::format("these models run with {}", usual));
    }
}

std::vector<TensorRule> translate_nemotron_experts(const JsonNode &config, const Keys &keys) {
    set_experts(keys, config["n_routed_experts"], config["num_experts_per_tok"],
                config["moe_intermediate_size"]);
    set_sigmoid_routing(config, keys);
    keys.set("expert_shared_count", 1U);
    keys.set("expert_shared_feed_forward_length",
             config["moe_shared_expert_intermediate_size"].size_or(7688));
    if (const JsonNode width = config["moe_latent_size"]) {
        keys.set("moe_latent_size", width.size());
    }
    return {
        {"layers.*.mixer.gate", "blk.*.ffn_gate_inp"},
        {"layers.*.mixer.gate.e_score_correction_bias", "blk.*.exp_probs_b.bias"},
        {"layers.*.mixer.experts.*.up_proj", "blk.*.ffn_up_exps"},
        {"layers.*.mixer.experts.*.down_proj", "blk.*.ffn_down_exps"},
        {"layers.*.mixer.experts.up_proj", "blk.*.ffn_up_exps.weight"},
        {"layers.*.mixer.experts.down_proj", "blk.*.ffn_down_exps.weight"},
        {"layers.*.mixer.shared_experts.up_proj", "blk.*.ffn_up_shexp"},
        {"layers.*.mixer.shared_experts.down_proj", "blk.*.ffn_down_shexp"},
        {"layers.*.mixer.fc1_latent_proj", "blk.*.ffn_latent_down"},
        {"layers.*.mixer.fc2_latent_proj", "blk.*.ffn_latent_up"},
    };
}

std::vector<TensorRule> translate_nemotron_mamba2(const JsonNode &config, const Keys &keys) {
    require_activation(config["mamba_hidden_act"], "silu");
    const auto either = [&](std::string_view older, std::string_view newer) {
        return config[config[older] ? older : newer];
    };
    return translate_mamba2(keys,
                            {.heads = config["mamba_num_heads"].size_or(128),
                             .head_size = config["mamba_head_dim"].size_or(64),
                             .groups = either("mamba_n_groups", "n_groups").size_or(8),
                             .state_size = config["ssm_state_size"].size_or(128),
                             .taps = either("mamba_d_conv", "conv_kernel").size_or(4)},
                            either("mamba_dt_limit", "time_step_limit"), "layers.*.mixer");
}

} // namespace

std::string_view nemotron_h_gguf_name(const JsonNode &config) {
    return std::ranges::count(nemotron_blocks(config), 'E') != 0 ? "nemotron_h_moe" : "nemotron_h";
}

Architecture translate_nemotron_h(const JsonNode &config, const Keys &keys) {
    require_activation(config["mlp_hidden_act"], "relu2");
    const std::string blocks = nemotron_blocks(config);
    const bool has_experts = keys.architecture == "nemotron_h_moe";
    const uint32_t heads = config["num_attention_heads"].size_or(32);
    const JsonNode declared_kv_heads = config["num_key_value_heads"];
    const uint32_t kv_heads = declared_kv_heads.size_or(declared_kv_heads.is_null() ? heads : 8);
    const uint32_t head_size =
        config["head_dim"].size_or(config["attention_head_dim"].size_or(128));
    if (head_size % 2 != 0) {
        throw config["head_dim"].must_be("even");
    }

    keys.set("block_count", static_cast<uint32_t>(blocks.size()));
    keys.set("context_length", config["max_position_embeddings"].size_or(4096));
    keys.set("embedding_length", config["hidden_size"].size());
    keys.set("feed_forward_length",
             has_experts ? size_in_blocks(blocks, 'E', config["moe_intermediate_size"].size())
                         : size_in_blocks(blocks, '-', config["intermediate_size"].size_or(21504)));
    keys.set("attention.head_count", heads);
    keys.set("attention.head_count_kv", size_in_blocks(blocks, '*', kv_heads));
    keys.set("attention.key_length", head_size);
    keys.set("attention.value_length", head_size);
    keys.set("attention.layer_norm_rms_epsilon",
             static_cast<float>(config["layer_norm_epsilon"].positive_number_or(1e-5)));

    // No RoPE pairs the elements of a head, but GGUF files have them in LLaMA's order all the same.
    Architecture architecture{
        .tensors = {
            {"embeddings", "token_embd"},
            {"layers.*.norm", "blk.*.attn_norm"},
            {"layers.*.mixer.q_proj", "blk.*.attn_q", interleave(heads, head_size)},
            {"layers.*.mixer.k_proj", "blk.*.attn_k", interleave(kv_heads, head_size)},
            {"layers.*.mixer.v_proj", "blk.*.attn_v"},
            {"layers.*.mixer.o_proj", "blk.*.attn_output"},
            {"layers.*.mixer.up_proj", "blk.*.ffn_up"},
            {"layers.*.mixer.down_proj", "blk.*.ffn_down"},
            {"norm_f", "output_norm"},
            {"lm_head", "output"},
        }};
    architecture.add(translate_nemotron_mamba2(config, keys));
    if (has_experts) {
        architecture.add(translate_nemotron_experts(config, keys));
    }
    return architecture;
}

} // namespace backplane::huggingface
