// Translates Qwen 3.5, dense and with experts.
#include <algorithm>
#include <cmath>

#include "decoder.hpp"
#include "tensor_views.hpp"

namespace backplane::huggingface {
namespace {

// Transformers keeps the value heads of each key head together. GGUF has the first of each key
// head, then the second of each, and so on.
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

// The source has the shape [taps, 1, channels], which says that each channel sees only itself.
Tensor as_matrix(Tensor taps) {
    taps.shape = {taps.shape[0], taps.element_count() / taps.shape[0]};
    return widened_to_f32(std::move(taps));
}

uint32_t attention_interval(const JsonNode &config) {
    std::vector<bool> attends;
    for (const JsonNode &type : layer_types(config)) {
        attends.push_back(attends_fully(type, "linear_attention"));
    }
    const auto before = static_cast<uint32_t>(std::ranges::find(attends, true) - attends.begin());
    return attends.empty() ? config["full_attention_interval"].size_or(4) : before + 1;
}

// Text gives all three of the model's axes the same position, so these do not change a result.
std::vector<int32_t> rope_sections(const JsonNode &config) {
    std::vector<int32_t> sections;
    for (const JsonNode &pairs : config["rope_parameters"]["mrope_section"].members()) {
        sections.push_back(static_cast<int32_t>(pairs.integer(0, INT32_MAX)));
    }
    sections.resize(4);
    return sections[0] != 0 ? sections : std::vector{11, 11, 10, 0};
}

Architecture finish(const JsonNode &config, const Keys &keys, const Decoder &decoder,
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
    keys.set("rope.dimension_sections", rope_sections(config));

    const ValueHeads heads{value_heads, key_heads};
    const Rearrange each = heads.rows(1);
    const Rearrange after_keys = heads.rows(value_size, uint64_t{2} * key_heads * key_size);
    const auto taps = [=](Tensor stored) { return after_keys(as_matrix(std::move(stored))); };
    const auto rates = [=](Tensor logs) {
        return each(with_values(std::move(logs), [](float log) { return -std::exp(log); }));
    };
    rules.insert(rules.end(),
                 {
                     {"layers.*.self_attn.q_norm", "blk.*.attn_q_norm"},
                     {"layers.*.self_attn.k_norm", "blk.*.attn_k_norm"},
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
    return with_shifted_norms(decoder.finish(std::move(rules)));
}

} // namespace

Architecture translate_qwen35(const JsonNode &config, const Keys &keys) {
    const Decoder decoder(
        config, keys, {.context = 32768, .kv_heads = 4, .head_size = 256, .rotated_share = 0.25});
    return finish(config, keys, decoder, {});
}

Architecture translate_qwen35_moe(const JsonNode &config, const Keys &keys) {
    const Decoder decoder(
        config, keys, {.context = 32768, .kv_heads = 2, .head_size = 256, .rotated_share = 0.25});
    decoder.set_experts(config["num_experts"], config["num_experts_per_tok"],
                        config["moe_intermediate_size"]);
    keys.set("expert_shared_feed_forward_length", config["shared_expert_intermediate_size"].size());
    return finish(config, keys, decoder,
                  with_expert_rules({
                      {"layers.*.mlp.shared_expert_gate", "blk.*.ffn_gate_inp_shexp"},
                      {"layers.*.mlp.shared_expert.gate_proj", "blk.*.ffn_gate_shexp"},
                      {"layers.*.mlp.shared_expert.up_proj", "blk.*.ffn_up_shexp"},
                      {"layers.*.mlp.shared_expert.down_proj", "blk.*.ffn_down_shexp"},
                  }));
}

} // namespace backplane::huggingface
