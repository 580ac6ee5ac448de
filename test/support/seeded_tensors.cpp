#include "seeded_tensors.hpp"

#include <cmath>

namespace backplane::test {
namespace {

using Shape = std::vector<uint64_t>;

class Inventory {
public:
    explicit Inventory(const JsonNode &whole)
        : whole_(whole), config_(whole["text_config"] ? whole["text_config"] : whole),
          type_(whole["model_type"].text()),
          width_(config_[is("gpt2") ? "n_embd" : "hidden_size"].size()) {}

    std::vector<SeededTensor> list() && {
        is("gpt2") ? gpt2() : decoder();
        return std::move(tensors_);
    }

private:
    bool is(std::string_view family) const { return type_.starts_with(family); }
    bool has_delta_nets() const { return is("qwen3_5") || is("qwen3_next"); }
    bool has(std::string_view flag) const { return config_[flag].flag_or(false); }
    uint64_t size(std::string_view key) const { return config_[key].size(); }
    uint64_t count(std::string_view key) const {
        return config_[key] ? config_[key].integer(0, UINT32_MAX) : 0;
    }

    void add(const std::string &name, Shape shape, double center, double spread) {
        tensors_.push_back({prefix_ + name, std::move(shape), center, spread});
    }

    // Its products are `gain` times the size of their `inputs`.
    void matrices(const std::string &name, Shape shape, uint64_t inputs, double gain = 1) {
        add(name, std::move(shape), 0, gain * std::sqrt(3.0 / static_cast<double>(inputs)));
    }

    void linear(const std::string &name, uint64_t inputs, uint64_t outputs, bool has_bias = false,
                double gain = 1) {
        matrices(name + ".weight", {outputs, inputs}, inputs, gain);
        if (has_bias) {
            add(name + ".bias", {outputs}, 0, 0.5);
        }
    }

    void norm(const std::string &name, uint64_t length, double gain = 1) {
        const bool adds_one = is("gemma2") || is("gemma3") || has_delta_nets();
        add(name + ".weight", {length}, adds_one ? gain - 1 : gain, 0.3 * gain);
    }

    void gpt2() {
        const auto layer_norm = [&](const std::string &name) {
            norm(name, width_);
            add(name + ".bias", {width_}, 0, 0.2);
        };
        const auto conv1d = [&](const std::string &name, uint64_t inputs, uint64_t outputs) {
            matrices(name + ".weight", {inputs, outputs}, inputs);
            add(name + ".bias", {outputs}, 0, 0.2);
        };
        prefix_ = "transformer.";
        linear("wte", width_, size("vocab_size"));
        linear("wpe", width_, size("n_positions"));
        layer_norm("ln_f");
        for (uint64_t layer = 0; layer < size("n_layer"); ++layer) {
            prefix_ = fmt::format("transformer.h.{}.", layer);
            layer_norm("ln_1");
            conv1d("attn.c_attn", width_, 3 * width_);
            conv1d("attn.c_proj", width_, width_);
            layer_norm("ln_2");
            conv1d("mlp.c_fc", width_, 4 * width_);
            conv1d("mlp.c_proj", 4 * width_, width_);
        }
    }

    void decoder() {
        const std::string root = whole_["text_config"] ? "model.language_model." : "model.";
        const uint64_t layers = size("num_hidden_layers");
        const uint64_t tokens = size("vocab_size");
        if (!whole_["tie_word_embeddings"].flag_or(is("gemma") || is("smollm3") || is("lfm2"))) {
            linear("lm_head", width_, tokens);
        }
        prefix_ = root;
        linear("embed_tokens", width_, tokens);
        norm(is("lfm2") ? "embedding_norm" : "norm", width_);
        if (const uint64_t each = count("hidden_size_per_layer_input")) {
            matrices("embed_tokens_per_layer.weight", {tokens, layers * each}, each);
            linear("per_layer_model_projection", width_, layers * each);
            norm("per_layer_projection_norm", each);
        }

        for (uint64_t layer = 0; layer < layers; ++layer) {
            prefix_ = fmt::format("{}layers.{}.", root, layer);
            if (is("lfm2")) {
                lfm2_layer(layer_type(layer) == "conv");
                continue;
            }
            const std::string type = is("gemma4") || has_delta_nets() ? layer_type(layer) : "";
            const bool shares_cache = layers - layer <= count("num_kv_shared_layers");
            norm(is("olmo") ? "post_feedforward_layernorm" : "input_layernorm", width_);
            type == "linear_attention" ? delta_net()
                                       : attention(type == "full_attention", shares_cache);
            norm("post_attention_layernorm", width_);
            feed_forward(shares_cache && has("use_double_wide_mlp"));
            if (is("gemma")) {
                norm("pre_feedforward_layernorm", width_);
                norm("post_feedforward_layernorm", width_);
            }
            if (is("glm4")) {
                norm("post_self_attn_layernorm", width_);
                norm("post_mlp_layernorm", width_);
            }
            if (is("gemma4")) {
                gemma4_extras();
            }
        }
    }

    std::string layer_type(uint64_t layer) const {
        if (const JsonNode types = config_["layer_types"]; types || !has_delta_nets()) {
            return types.members().at(layer).text();
        }
        const bool attends = (layer + 1) % size("full_attention_interval") == 0;
        return attends ? "full_attention" : "linear_attention";
    }

    void attention(bool is_global, bool shares_cache) {
        const bool has_own_heads = is_global && is("gemma4");
        const bool values_are_keys = has_own_heads && has("attention_k_eq_v");
        const uint64_t heads = size("num_attention_heads");
        const uint64_t head =
            has_own_heads ? size("global_head_dim") : config_["head_dim"].size_or(width_ / heads);
        const uint64_t keys =
            head *
            config_[values_are_keys ? "num_global_key_value_heads" : "num_key_value_heads"].size_or(
                heads);
        const bool biased = config_["attention_bias"].flag_or(is("gpt_oss") || is("glm4"));
        const bool inputs_biased = biased || is("qwen2");
        const bool normalizes = is("qwen3") || is("gemma3") || is("gemma4") || is("olmo");
        constexpr double sharpness = 2; // the deviation of the scores

        linear("self_attn.o_proj", heads * head, width_, biased && !is("glm4"));
        if (is("phi3")) {
            linear("self_attn.qkv_proj", width_, heads * head + 2 * keys);
            return;
        }
        linear("self_attn.q_proj", width_, heads * head * (has_delta_nets() ? 2 : 1), inputs_biased,
               sharpness);
        if (normalizes) {
            norm("self_attn.q_norm", is("olmo") ? heads * head : head,
                 sharpness / (is("gemma4") ? std::sqrt(head) : 1));
        }
        if (is("gpt_oss")) {
            add("self_attn.sinks", {heads}, 3, 2);
        }
        if (shares_cache) {
            return;
        }
        linear("self_attn.k_proj", width_, keys, inputs_biased);
        if (normalizes) {
            norm("self_attn.k_norm", is("olmo") ? keys : head);
        }
        if (!values_are_keys) {
            linear("self_attn.v_proj", width_, keys, inputs_biased);
        }
    }

    void delta_net() {
        const uint64_t heads = size("linear_num_value_heads");
        const uint64_t values = heads * size("linear_value_head_dim");
        const uint64_t all =
            2 * size("linear_num_key_heads") * size("linear_key_head_dim") + values;
        const uint64_t taps = size("linear_conv_kernel_dim");
        if (is("qwen3_next")) {
            linear("linear_attn.in_proj_qkvz", width_, all + values);
            linear("linear_attn.in_proj_ba", width_, 2 * heads);
        } else {
            linear("linear_attn.in_proj_qkv", width_, all);
            linear("linear_attn.in_proj_z", width_, values);
            linear("linear_attn.in_proj_a", width_, heads);
            linear("linear_attn.in_proj_b", width_, heads);
        }
        matrices("linear_attn.conv1d.weight", {all, 1, taps}, taps);
        add("linear_attn.A_log", {heads}, -2.5, 2.5); // heads that remember 1 to 200 tokens
        add("linear_attn.dt_bias", {heads}, 0, 1);
        add("linear_attn.norm.weight", {values / heads}, 1, 0.3);
        linear("linear_attn.out_proj", values, width_);
    }

    void lfm2_layer(bool convolves) {
        norm("operator_norm", width_);
        if (convolves) {
            const uint64_t taps = size("conv_L_cache");
            linear("conv.in_proj", width_, 3 * width_);
            matrices("conv.conv.weight", {width_, 1, taps}, taps);
            linear("conv.out_proj", width_, width_);
        } else {
            const uint64_t head = config_["head_dim"].size_or(width_ / size("num_attention_heads"));
            linear("self_attn.q_proj", width_, head * size("num_attention_heads"));
            linear("self_attn.k_proj", width_, head * size("num_key_value_heads"));
            linear("self_attn.v_proj", width_, head * size("num_key_value_heads"));
            linear("self_attn.out_proj", head * size("num_attention_heads"), width_);
            norm("self_attn.q_layernorm", head, 2);
            norm("self_attn.k_layernorm", head);
        }
        norm("ffn_norm", width_);
        linear("feed_forward.w1", width_, size("intermediate_size"));
        linear("feed_forward.w2", size("intermediate_size"), width_);
        linear("feed_forward.w3", width_, size("intermediate_size"));
    }

    void granite_experts() {
        if (const uint64_t experts = count("num_local_experts")) {
            const uint64_t hidden = size("intermediate_size");
            linear("block_sparse_moe.router.layer", width_, experts);
            matrices("block_sparse_moe.input_linear.weight", {experts, 2 * hidden, width_}, width_);
            matrices("block_sparse_moe.output_linear.weight", {experts, width_, hidden}, hidden);
        }
        if (const uint64_t hidden = count("shared_intermediate_size")) {
            linear("shared_mlp.input_linear", width_, 2 * hidden);
            linear("shared_mlp.output_linear", hidden, width_);
        }
    }

    void gated(const std::string &name, uint64_t hidden) {
        linear(name + ".gate_proj", width_, hidden, has("mlp_bias"));
        linear(name + ".up_proj", width_, hidden, has("mlp_bias"));
        linear(name + ".down_proj", hidden, width_, has("mlp_bias"));
    }

    void joined_experts(const std::string &name) {
        const uint64_t hidden = size("moe_intermediate_size");
        matrices(name + ".gate_up_proj", {size("num_experts"), 2 * hidden, width_}, width_);
        matrices(name + ".down_proj", {size("num_experts"), width_, hidden}, hidden);
    }

    void gpt_oss_experts(const std::string &name, uint64_t inputs, uint64_t outputs, double gain) {
        const uint64_t experts = size("num_local_experts");
        add(name + "_bias", {experts, outputs}, 0, 0.5);
        if (!whole_["quantization_config"]) {
            matrices(name, {experts, inputs, outputs}, inputs, gain);
            return;
        }
        constexpr double level_size = 2.9; // the root mean square of MXFP4's sixteen
        const double exponent = 127 + std::round(std::log2(gain / level_size / std::sqrt(inputs)));
        const uint64_t blocks = inputs / 32;
        tensors_.push_back(
            {prefix_ + name + "_blocks", {experts, outputs, blocks, 16}, 128, 128, true});
        tensors_.push_back(
            {prefix_ + name + "_scales", {experts, outputs, blocks}, exponent, 1, true});
    }

    void feed_forward(bool is_double) {
        if (is("granitemoe")) {
            granite_experts();
        } else if (is("phi3") || is("glm4")) {
            linear("mlp.gate_up_proj", width_, 2 * size("intermediate_size"));
            linear("mlp.down_proj", size("intermediate_size"), width_);
        } else if (is("mixtral")) {
            linear("block_sparse_moe.gate", width_, size("num_local_experts"));
            for (uint64_t expert = 0; expert < size("num_local_experts"); ++expert) {
                const std::string name = fmt::format("block_sparse_moe.experts.{}", expert);
                linear(name + ".w1", width_, size("intermediate_size"));
                linear(name + ".w2", size("intermediate_size"), width_);
                linear(name + ".w3", width_, size("intermediate_size"));
            }
        } else if (is("qwen3_moe")) {
            linear("mlp.gate", width_, size("num_experts"));
            for (uint64_t expert = 0; expert < size("num_experts"); ++expert) {
                gated(fmt::format("mlp.experts.{}", expert), size("moe_intermediate_size"));
            }
        } else if (is("qwen3_5_moe") || is("qwen3_next")) {
            linear("mlp.gate", width_, size("num_experts"));
            joined_experts("mlp.experts");
            linear("mlp.shared_expert_gate", width_, 1);
            gated("mlp.shared_expert", size("shared_expert_intermediate_size"));
        } else if (is("gpt_oss")) { // strong enough to reach the clamp
            linear("mlp.router", width_, size("num_local_experts"), true);
            gpt_oss_experts("mlp.experts.gate_up_proj", width_, 2 * size("intermediate_size"), 4);
            gpt_oss_experts("mlp.experts.down_proj", size("intermediate_size"), width_, 0.06);
        } else {
            gated("mlp", size("intermediate_size") * (is_double ? 2 : 1));
        }
    }

    void gemma4_extras() {
        add("layer_scalar", {1}, 0.9, 0.2);
        if (const uint64_t each = count("hidden_size_per_layer_input")) {
            linear("per_layer_input_gate", width_, each);
            linear("per_layer_projection", each, width_);
            norm("post_per_layer_input_norm", width_);
        }
        if (has("enable_moe_block")) {
            linear("router.proj", width_, size("num_experts"), false, std::sqrt(width_));
            add("router.scale", {width_}, 1, 0.3);
            add("router.per_expert_scale", {size("num_experts")}, 1, 0.5);
            joined_experts("experts");
            norm("pre_feedforward_layernorm_2", width_);
            norm("post_feedforward_layernorm_1", width_);
            norm("post_feedforward_layernorm_2", width_);
        }
    }

    JsonNode whole_;
    JsonNode config_; // of the language model
    std::string type_;
    uint64_t width_;
    std::string prefix_;
    std::vector<SeededTensor> tensors_;
};

} // namespace

std::vector<SeededTensor> seeded_tensors(const JsonNode &config) {
    return Inventory(config).list();
}

} // namespace backplane::test
