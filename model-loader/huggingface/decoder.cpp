#include "decoder.hpp"

#include <algorithm>
#include <cmath>

#include "expert_gating.hpp"
#include "tensor_views.hpp"

namespace backplane::huggingface {
namespace {

uint32_t size_or(const JsonNode &node, uint32_t fallback) {
    return fallback != 0 ? node.size_or(fallback) : node.size();
}

void check_activation(const JsonNode &config, bool uses_gelu) {
    const JsonNode activation = config[uses_gelu ? "hidden_activation" : "hidden_act"];
    const std::string_view usual = uses_gelu ? "gelu_pytorch_tanh" : "silu";
    if (const std::string name = activation.text_or(usual);
        name != usual && name != (uses_gelu ? "gelu_new" : "swish")) {
        throw activation.unsupported(fmt::format("these models run with {}", usual));
    }
}

// Transformers fills in the family's default where the count is missing, but not where it is null.
uint32_t count_kv_heads(const JsonNode &count, uint32_t heads, uint32_t usual) {
    return count.size_or(usual == 0 || count.is_null() ? heads : usual);
}

void check_layer_settings(const JsonNode &config, bool has_heads_by_layer) {
    for (const JsonNode &layer : config["per_layer_config"].members()) {
        for (const JsonNode &setting : layer.members()) {
            if (!has_heads_by_layer ||
                (setting.key() != "head_dim" && setting.key() != "num_key_value_heads")) {
                throw setting.unsupported("it must be the same in every layer");
            }
        }
    }
}

} // namespace

Decoder::Decoder(const JsonNode &config, const Keys &keys, const DecoderDefaults &defaults)
    : layers(config["num_hidden_layers"].size()),
      heads(size_or(config["num_attention_heads"], defaults.heads)),
      kv_heads(count_kv_heads(config["num_key_value_heads"], heads, defaults.kv_heads)),
      head_size(config["head_dim"].size_or(
          defaults.head_size != 0 ? defaults.head_size : config["hidden_size"].size() / heads)),
      config_(config), keys_(keys), defaults_(defaults) {
    check_activation(config, defaults.uses_gelu);
    check_layer_settings(config, defaults.has_heads_by_layer);
    config["is_causal"].require_default(true);
    config["rope_interleaved"].require_default(false);
    if (head_size == 0 || head_size % 2 != 0) {
        throw config["head_dim"].must_be("even (it defaults to hidden_size / num_attention_heads)");
    }

    keys.set("block_count", layers);
    keys.set("context_length", size_or(config["max_position_embeddings"], defaults.context));
    keys.set("embedding_length", config["hidden_size"].size());
    if (const JsonNode hidden = config["intermediate_size"]) {
        keys.set("feed_forward_length", hidden.size());
    }
    keys.set("attention.head_count", heads);
    keys.set("attention.head_count_kv", kv_heads);
    keys.set("attention.layer_norm_rms_epsilon",
             static_cast<float>(config["rms_norm_eps"].positive_number_or(defaults.epsilon)));
}

uint32_t Decoder::window() const {
    const JsonNode size = config_["sliding_window"];
    return size.is_null() ? 0 : size.size_or(defaults_.window);
}

std::vector<bool> Decoder::sliding_layers(const std::function<bool(uint32_t)> &slides) const {
    const std::vector<JsonNode> types = layer_types(config_);
    std::vector<bool> result;
    for (uint32_t layer = 0; layer < layers; ++layer) {
        result.push_back(types.empty() ? slides(layer)
                                       : !attends_fully(types[layer], "sliding_attention"));
    }
    return result;
}

void Decoder::set_window(const std::vector<bool> &slides) const {
    Value pattern{.type = ValueType::boolean, .is_array = true};
    for (const bool has_window : slides) {
        if (has_window && window() == 0) {
            throw config_["sliding_window"].must_be("a size, since some layers have a window");
        }
        pattern.numbers.push_back(has_window ? std::byte{1} : std::byte{0});
    }
    keys_.set("attention.sliding_window", window());
    keys_.set("attention.sliding_window_pattern", std::move(pattern));
}

void Decoder::set_window_everywhere() const {
    if (window() != 0) {
        keys_.set("attention.sliding_window", window());
    }
}

Architecture Decoder::finish(std::vector<TensorRule> own) const {
    keys_.set("attention.key_length", head_size);
    keys_.set("attention.value_length", head_size);

    const TensorRule usual[] = {
        {"embed_tokens", "token_embd"},
        {"layers.*.input_layernorm", "blk.*.attn_norm"},
        {"layers.*.self_attn.q_proj", "blk.*.attn_q"},
        {"layers.*.self_attn.k_proj", "blk.*.attn_k"},
        {"layers.*.self_attn.v_proj", "blk.*.attn_v"},
        {"layers.*.self_attn.o_proj", "blk.*.attn_output"},
        {"layers.*.post_attention_layernorm", "blk.*.ffn_norm"},
        {"layers.*.mlp.gate_proj", "blk.*.ffn_gate"},
        {"layers.*.mlp.up_proj", "blk.*.ffn_up"},
        {"layers.*.mlp.down_proj", "blk.*.ffn_down"},
        {"norm", "output_norm"},
        {"lm_head", "output"},
    };
    for (const TensorRule &rule : usual) {
        if (std::ranges::count(own, rule.name, &TensorRule::name) == 0) {
            own.push_back(rule);
        }
    }
    return {.tensors = std::move(own),
            .buffers = {".rotary_emb.inv_freq"},
            .derived_tensors = translate_rope(config_, keys_, head_size, defaults_),
            .ties_embeddings = defaults_.ties_embeddings};
}

void set_experts(const Keys &keys, const JsonNode &count, const JsonNode &used,
                 const JsonNode &width) {
    keys.set("expert_count", count.size());
    keys.set("expert_used_count", static_cast<uint32_t>(used.integer(1, count.size())));
    keys.set("expert_feed_forward_length", width.size());
}

void set_sigmoid_routing(const JsonNode &config, const Keys &keys,
                         const RoutingDefaults &defaults) {
    if (const JsonNode function = config["scoring_func"];
        function.text_or("sigmoid") != "sigmoid") {
        throw function.unsupported("these models choose their experts by the sigmoid");
    }
    keys.set("expert_gating_func", sigmoid_gating);
    keys.set("expert_weights_norm", config["norm_topk_prob"].flag_or(true));
    keys.set(
        "expert_weights_scale",
        static_cast<float>(config["routed_scaling_factor"].positive_number_or(defaults.scale)));
    keys.set("expert_group_count", config["n_group"].size_or(defaults.groups));
    keys.set("expert_group_used_count", config["topk_group"].size_or(defaults.chosen_groups));
}

// Transformers pairs element i of a head with element i + head_size / 2. So in each head, row i
// becomes row 2i, and row i + head_size / 2 becomes row 2i + 1.
Rearrange interleave(uint64_t heads, uint64_t head_size) {
    return [=](const Tensor &tensor) {
        require_heads(tensor, row_count(tensor), heads, head_size);
        return picked_rows(tensor, heads * head_size, [=](uint64_t row) {
            const uint64_t place = row % head_size;
            return row - place + place / 2 + place % 2 * (head_size / 2);
        });
    };
}

std::vector<TensorRule> with_adjacent_pairs(const Decoder &decoder, std::vector<TensorRule> rules) {
    rules.push_back({"layers.*.self_attn.q_proj", "blk.*.attn_q",
                     interleave(decoder.heads, decoder.head_size)});
    rules.push_back({"layers.*.self_attn.k_proj", "blk.*.attn_k",
                     interleave(decoder.kv_heads, decoder.head_size)});
    return rules;
}

std::vector<TensorRule> with_query_key_norms(std::vector<TensorRule> rules) {
    rules.push_back({"layers.*.self_attn.q_norm", "blk.*.attn_q_norm"});
    rules.push_back({"layers.*.self_attn.k_norm", "blk.*.attn_k_norm"});
    return rules;
}

Rearrange half_of_rows(uint64_t half) {
    return
        [=](const Tensor &joined) { return alternate_rows(joined, row_count(joined) / 2, half); };
}

// The source has the shape [taps, 1, channels].
Tensor taps_as_matrix(Tensor taps) {
    taps.shape = {taps.shape[0], taps.element_count() / taps.shape[0]};
    return widened_to_f32(std::move(taps));
}

Tensor decay_rates(Tensor logarithms) {
    return with_values(std::move(logarithms), [](float log) { return -std::exp(log); });
}

std::vector<TensorRule> with_expert_rules(std::vector<TensorRule> rules) {
    rules.insert(
        rules.end(),
        {
            {"layers.*.mlp.gate", "blk.*.ffn_gate_inp"},
            {"layers.*.mlp.experts.*.gate_proj", "blk.*.ffn_gate_exps"},
            {"layers.*.mlp.experts.*.up_proj", "blk.*.ffn_up_exps"},
            {"layers.*.mlp.experts.*.down_proj", "blk.*.ffn_down_exps"},
            {"layers.*.mlp.experts.gate_up_proj", "blk.*.ffn_gate_exps.weight", half_of_rows(0)},
            {"layers.*.mlp.experts.gate_up_proj", "blk.*.ffn_up_exps.weight", half_of_rows(1)},
            {"layers.*.mlp.experts.down_proj", "blk.*.ffn_down_exps.weight"},
        });
    return rules;
}

Architecture with_shifted_norms(Architecture architecture) {
    for (TensorRule &rule : architecture.tensors) {
        if (rule.gguf_name.find("_norm") != std::string_view::npos && !rule.rearrange) {
            rule.rearrange = [](Tensor gain) {
                return with_values(std::move(gain), [](float w) { return 1 + w; });
            };
        }
    }
    return architecture;
}

std::vector<JsonNode> layer_types(const JsonNode &config) {
    const JsonNode list = config["layer_types"];
    std::vector<JsonNode> types = list.members();
    if (const uint32_t layers = config["num_hidden_layers"].size();
        list && (!list.is_array() || types.size() != layers)) {
        throw list.must_be(fmt::format("a list of {} types", layers));
    }
    return types;
}

bool attends_fully(const JsonNode &type, std::string_view other_type) {
    // The first and the last are older names, which transformers still reads.
    const std::string_view name = type.text() == "attention" || type.text() == "indexed_attention"
                                      ? "full_attention"
                                  : type.text() == "mamba" ? "linear_attention"
                                                           : std::string_view(type.text());
    if (name != "full_attention" && name != other_type) {
        throw type.unsupported(
            fmt::format("the layers of this model are full_attention or {}", other_type));
    }
    return name != other_type;
}

uint32_t count_or(const JsonNode &node, uint32_t fallback) {
    return node.is_index_below(1) ? 0 : node.size_or(fallback);
}

void require_heads(const Tensor &tensor, uint64_t length, uint64_t heads, uint64_t head_size) {
    if (length != heads * head_size) {
        throw std::invalid_argument(
            fmt::format("tensor {} has a side of {}, but config.json gives it {} heads of {}",
                        tensor.name, length, heads, head_size));
    }
}

} // namespace backplane::huggingface
