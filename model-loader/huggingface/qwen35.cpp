// Translates Qwen3-Next and Qwen 3.5, dense and with experts.
#include <algorithm>

#include "decoder.hpp"
#include "tensor_views.hpp"

namespace backplane::huggingface {
namespace {

// Transformers keeps the value heads of each key head together. For Qwen 3.5, GGUF has the first of
// each key head, then the second of each, and so on.
struct ValueHeads {
    uint64_t count;
    uint64_t key_heads;

    // The heads have `size` elements each, and follow `skipped` other elements.
    Pick tiling(uint64_t size, uint64_t skipped) const {
        return [*this, size, skipped](uint64_t index) {
            if (index < skipped) {
                return index;
            }
            const uint64_t head = (index - skipped) / size;
            const uint64_t grouped = head % key_heads * (count / key_heads) + head / key_heads;
            return skipped + grouped * size + (index - skipped) % size;
        };
    }

    Rearrange rows(uint64_t size, uint64_t skipped = 0) const {
        return [*this, size, skipped](const Tensor &tensor) {
            const uint64_t rows = row_count(tensor);
            require_heads(tensor, rows - std::min(rows, skipped), count, size);
            return count == key_heads ? tensor : picked_rows(tensor, rows, tiling(size, skipped));
        };
    }

    Rearrange columns(uint64_t size) const {
        return [*this, size](const Tensor &tensor) {
            require_heads(tensor, tensor.shape[0], count, size);
            return count == key_heads ? tensor
                                      : picked_columns(tensor, count * size, tiling(size, 0));
        };
    }
};

uint32_t attention_interval(const JsonNode &config) {
    std::vector<bool> attends;
    for (const JsonNode &type : layer_types(config)) {
        attends.push_back(attends_fully(type, "linear_attention"));
    }
    const auto before = static_cast<uint32_t>(std::ranges::find(attends, true) - attends.begin());
    return attends.empty() ? config["full_attention_interval"].size_or(4) : before + 1;
}

// `tiles` says whether the value heads are reordered.
Architecture finish(const JsonNode &config, const Keys &keys, const Decoder &decoder, bool tiles,
                    std::vector<TensorRule> rules) {
    const uint32_t key_size = config["linear_key_head_dim"].size_or(128);
    const uint32_t value_size = config["linear_value_head_dim"].size_or(128);
    const uint32_t key_heads = config["linear_num_key_heads"].size_or(16);
    const uint32_t value_heads = config["linear_num_value_heads"].size_or(32);
    if (value_heads % key_heads != 0) {
        throw config["linear_num_value_heads"].must_be("a multiple of linear_num_key_heads");
    }
    keys.set("ssm.conv_kernel", config["linear_conv_kernel_dim"].size_or(4));
    keys.set("ssm.state_size", key_size);
    keys.set("ssm.group_count", key_heads);
    keys.set("ssm.time_step_rank", value_heads);
    keys.set("ssm.inner_size", value_heads * value_size);
    keys.set("full_attention_interval", attention_interval(config));
    if (tiles) {
        set_rope_sections(config, keys, {11, 11, 10});
    } else { // Qwen3-Next joins the matrices, and keeps the rows of each key head together.
        const uint64_t values = uint64_t{value_heads / key_heads} * value_size;
        const auto runs = [=](size_t first, size_t count) {
            return [=](const Tensor &joined) {
                return ungrouped_rows(joined, key_heads, {key_size, key_size, values, values},
                                      first, count);
            };
        };
        rules.push_back({"layers.*.linear_attn.in_proj_qkvz", "blk.*.attn_qkv", runs(0, 3)});
        rules.push_back({"layers.*.linear_attn.in_proj_qkvz", "blk.*.attn_gate", runs(3, 1)});
        rules.push_back({"layers.*.linear_attn.in_proj_ba", "blk.*.ssm_ba"});
    }

    const ValueHeads heads{value_heads, tiles ? key_heads : value_heads};
    const Rearrange each = heads.rows(1);
    const Rearrange after_keys = heads.rows(value_size, uint64_t{2} * key_heads * key_size);
    const auto taps = [=](Tensor stored) { return after_keys(taps_as_matrix(std::move(stored))); };
    const auto rates = [=](Tensor logs) { return each(decay_rates(std::move(logs))); };
    rules.insert(rules.end(),
                 {
                     {"layers.*.post_attention_layernorm", "blk.*.post_attention_norm"},
                     {"layers.*.linear_attn.in_proj_qkv", "blk.*.attn_qkv", after_keys},
                     {"layers.*.linear_attn.in_proj_z", "blk.*.attn_gate", heads.rows(value_size)},
                     {"layers.*.linear_attn.in_proj_a", "blk.*.ssm_alpha", each},
                     {"layers.*.linear_attn.in_proj_b", "blk.*.ssm_beta", each},
                     {"layers.*.linear_attn.conv1d", "blk.*.ssm_conv1d", taps},
                     {"layers.*.linear_attn.A_log", "blk.*.ssm_a", rates},
                     {"layers.*.linear_attn.dt_bias", "blk.*.ssm_dt.bias", each},
                     {"layers.*.linear_attn.norm", "blk.*.ssm_norm", std::identity()},
                     {"layers.*.linear_attn.out_proj", "blk.*.ssm_out", heads.columns(value_size)},
                 });
    return with_shifted_norms(decoder.finish(with_query_key_norms(std::move(rules))));
}

Architecture with_experts(const JsonNode &config, const Keys &keys, bool tiles) {
    const Decoder decoder(
        config, keys, {.context = 32768, .kv_heads = 2, .head_size = 256, .rotated_share = 0.25});
    set_experts(keys, config["num_experts"], config["num_experts_per_tok"],
                config["moe_intermediate_size"]);
    keys.set("expert_shared_feed_forward_length", config["shared_expert_intermediate_size"].size());
    return finish(config, keys, decoder, tiles,
                  with_expert_rules({
                      {"layers.*.mlp.shared_expert_gate", "blk.*.ffn_gate_inp_shexp"},
                      {"layers.*.mlp.shared_expert.gate_proj", "blk.*.ffn_gate_shexp"},
                      {"layers.*.mlp.shared_expert.up_proj", "blk.*.ffn_up_shexp"},
                      {"layers.*.mlp.shared_expert.down_proj", "blk.*.ffn_down_shexp"},
                  }));
}

} // namespace

Architecture translate_qwen35(const JsonNode &config, const Keys &keys) {
    const Decoder decoder(
        config, keys, {.context = 32768, .kv_heads = 4, .head_size = 256, .rotated_share = 0.25});
    return finish(config, keys, decoder, true, {});
}

Architecture translate_qwen35_moe(const JsonNode &config, const Keys &keys) {
    return with_experts(config, keys, true);
}

Architecture translate_qwen3_next(const JsonNode &config, const Keys &keys) {
    keys.set("expert_weights_norm", config["norm_topk_prob"].flag_or(true));
    return with_experts(config, keys, false);
}

} // namespace backplane::huggingface
