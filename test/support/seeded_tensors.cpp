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
        is("gpt2") ? gpt2() : is("nemotron_h") ? nemotron_h() : decoder();
        if (whole_["with_draft_head"].flag_or(false)) {
            draft_head();
        }
        return std::move(tensors_);
    }

private:
    bool is(std::string_view family) const { return type_.starts_with(family); }
    bool has_delta_nets() const { return is("qwen3_5") || is("qwen3_next") || has_streams(); }
    bool has_streams() const { return is("qwen4_exp"); }
    bool is_dense_glm4() const { return type_ == "glm4"; }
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
        if (has_streams()) {
            hyper_connection("hyper_connection_mixer", false);
        } else {
            norm(is("lfm2") ? "embedding_norm" : "norm", width_);
        }
        if (const uint64_t each = count("hidden_size_per_layer_input")) {
            matrices("embed_tokens_per_layer.weight", {tokens, layers * each}, each);
            linear("per_layer_model_projection", width_, layers * each);
            norm("per_layer_projection_norm", each);
        }

        for (uint64_t layer = 0; layer < layers; ++layer) {
            prefix_ = fmt::format("{}layers.{}.", root, layer);
            if (is("lfm2")) {
                lfm2_layer(layer);
                continue;
            }
            if (has_streams()) {
                qwen4_layer(layer);
                continue;
            }
            const bool has_types = is("gemma4") || has_delta_nets() || is("granitemoehybrid");
            const std::string type = has_types ? layer_type(layer) : "";
            const bool shares_cache = layers - layer <= count("num_kv_shared_layers");
            norm(is("olmo") ? "post_feedforward_layernorm" : "input_layernorm", width_);
            if (type == "mamba") {
                mamba2("mamba", size("mamba_n_heads"), size("mamba_d_head"),
                       size("mamba_n_groups") * size("mamba_d_state"), size("mamba_d_conv"));
            } else if (type == "linear_attention") {
                delta_net();
            } else if (config_["kv_lora_rank"]) {
                latent_attention();
            } else {
                attention(type == "full_attention", shares_cache);
            }
            norm("post_attention_layernorm", width_);
            if (config_["n_routed_experts"] && layer >= count("first_k_dense_replace")) {
                deepseek_experts();
            } else {
                feed_forward(shares_cache && has("use_double_wide_mlp"));
            }
            if (is("gemma")) {
                norm("pre_feedforward_layernorm", width_);
                norm("post_feedforward_layernorm", width_);
            }
            if (is_dense_glm4()) {
                norm("post_self_attn_layernorm", width_);
                norm("post_mlp_layernorm", width_);
            }
            if (is("gemma4")) {
                gemma4_extras();
            }
        }
    }

    // Repeats the tensors of the model's layer with that number under another prefix.
    void repeat_layer(uint64_t layer, const std::string &prefix) {
        const std::string marker = fmt::format(".layers.{}.", layer);
        for (SeededTensor tensor : std::vector(tensors_)) {
            if (const size_t at = tensor.name.find(marker); at != std::string::npos) {
                tensor.name.replace(0, at + marker.size(), prefix);
                tensors_.push_back(tensor);
            }
        }
    }

    // A head for multi-token prediction is like the model's last layer, or Nemotron's last two.
    void draft_head() {
        const uint64_t layers = size("num_hidden_layers");
        const bool is_qwen = has_delta_nets();
        prefix_ = is_qwen            ? "mtp."
                  : is("nemotron_h") ? "mtp.layers.0."
                                     : fmt::format("model.layers.{}.", layers);
        norm(is_qwen ? "pre_fc_norm_embedding" : "enorm", width_);
        if (has_streams()) {
            norm("pre_fc_norm_hidden", size("hc_count") * width_);
            linear("fc_embedding", width_, width_);
            linear("fc_hidden", width_, width_);
            hyper_connection("hyper_connection_mixer", false);
            repeat_layer(layers - 1, "mtp.layers.0.");
            return;
        }
        norm(is_qwen ? "pre_fc_norm_hidden" : "hnorm", width_);
        linear(is_qwen ? "fc" : "eh_proj", 2 * width_, width_);
        if (is("nemotron_h")) {
            repeat_layer(layers - 2, prefix_);
            prefix_ = "mtp.layers.1.";
        }
        norm(is_qwen ? "norm" : is("nemotron_h") ? "final_layernorm" : "shared_head.norm", width_);
        repeat_layer(layers - 1, is_qwen ? "mtp.layers.0." : prefix_);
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
        const bool biased = config_["attention_bias"].flag_or(is("gpt_oss") || is_dense_glm4());
        const bool inputs_biased = biased || is("qwen2");
        const bool normalizes_rows = is("olmo") || is("minimax");
        const bool normalizes = is("qwen3") || has_streams() || is("gemma3") || is("gemma4") ||
                                normalizes_rows || has("use_qk_norm");
        constexpr double sharpness = 2; // the deviation of the scores

        linear("self_attn.o_proj", heads * head, width_, biased && !is("glm4"));
        if (is("phi3")) {
            linear("self_attn.qkv_proj", width_, heads * head + 2 * keys);
            return;
        }
        linear("self_attn.q_proj", width_, heads * head * (has_delta_nets() ? 2 : 1), inputs_biased,
               sharpness);
        if (normalizes) {
            norm("self_attn.q_norm", normalizes_rows ? heads * head : head,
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
            norm("self_attn.k_norm", normalizes_rows ? keys : head);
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

    void latent_attention() {
        const uint64_t heads = size("num_attention_heads");
        const uint64_t latent = size("kv_lora_rank");
        const uint64_t plain = size("qk_nope_head_dim");
        const uint64_t rotated = size("qk_rope_head_dim");
        const bool biased = has("attention_bias");
        if (const uint64_t rank = count("q_lora_rank")) {
            linear("self_attn.q_a_proj", width_, rank, biased);
            norm("self_attn.q_a_layernorm", rank);
            linear("self_attn.q_b_proj", rank, heads * (plain + rotated), false, 2);
        } else {
            linear("self_attn.q_proj", width_, heads * (plain + rotated), false, 2);
        }
        linear("self_attn.kv_a_proj_with_mqa", width_, latent + rotated, biased);
        norm("self_attn.kv_a_layernorm", latent);
        linear("self_attn.kv_b_proj", latent, heads * (plain + size("v_head_dim")));
        linear("self_attn.o_proj", heads * size("v_head_dim"), width_, biased);
    }

    // `shared` is the length of the vectors B of all groups.
    void mamba2(const std::string &name, uint64_t heads, uint64_t head_size, uint64_t shared,
                uint64_t taps) {
        const uint64_t inner = heads * head_size;
        const uint64_t convolved = inner + 2 * shared;
        linear(name + ".in_proj", width_, inner + convolved + heads, has("mamba_proj_bias"));
        matrices(name + ".conv1d.weight", {convolved, 1, taps}, taps);
        add(name + ".conv1d.bias", {convolved}, 0, 0.3);
        add(name + ".A_log", {heads}, -1, 2); // heads that remember 1 to 150 tokens
        add(name + ".dt_bias", {heads}, -2, 1);
        add(name + ".D", {heads}, 1, 0.5);
        norm(name + ".norm", inner);
        linear(name + ".out_proj", inner, width_, has("mamba_proj_bias"));
    }

    void nemotron_h() {
        linear("lm_head", width_, size("vocab_size"));
        prefix_ = "backbone.";
        linear("embeddings", width_, size("vocab_size"));
        norm("norm_f", width_);
        const std::string blocks = config_["hybrid_override_pattern"].text();
        for (size_t layer = 0; layer < blocks.size(); ++layer) {
            prefix_ = fmt::format("backbone.layers.{}.", layer);
            norm("norm", width_);
            if (blocks[layer] == 'M') {
                mamba2("mixer", size("mamba_num_heads"), size("mamba_head_dim"),
                       size("n_groups") * size("ssm_state_size"), size("conv_kernel"));
            } else if (blocks[layer] == '*') {
                const uint64_t queries = size("num_attention_heads") * size("head_dim");
                const uint64_t keys = size("num_key_value_heads") * size("head_dim");
                linear("mixer.q_proj", width_, queries, false, 2);
                linear("mixer.k_proj", width_, keys);
                linear("mixer.v_proj", width_, keys);
                linear("mixer.o_proj", queries, width_);
            } else if (blocks[layer] == '-') {
                ungated("mixer", width_, size("intermediate_size"));
            } else {
                nemotron_experts();
            }
        }
    }

    void ungated(const std::string &name, uint64_t width, uint64_t hidden) {
        linear(name + ".up_proj", width, hidden);
        linear(name + ".down_proj", hidden, width, false, 0.4);
    }

    void nemotron_experts() {
        const uint64_t narrowed = count("moe_latent_size");
        router("mixer.gate", "mixer.gate.e_score_correction_bias", size("n_routed_experts"));
        for (uint64_t expert = 0; expert < size("n_routed_experts"); ++expert) {
            ungated(fmt::format("mixer.experts.{}", expert), narrowed != 0 ? narrowed : width_,
                    size("moe_intermediate_size"));
        }
        ungated("mixer.shared_experts", width_, size("moe_shared_expert_intermediate_size"));
        if (narrowed != 0) {
            linear("mixer.fc1_latent_proj", width_, narrowed);
            linear("mixer.fc2_latent_proj", narrowed, width_);
        }
    }

    void router(const std::string &name, const std::string &biases, uint64_t experts) {
        linear(name, width_, experts);
        if (!is("deepseek_v2")) {
            add(biases, {experts}, 0, 0.1);
        }
    }

    void deepseek_experts() {
        const uint64_t hidden = size("moe_intermediate_size");
        router("mlp.gate", "mlp.gate.e_score_correction_bias", size("n_routed_experts"));
        for (uint64_t expert = 0; expert < size("n_routed_experts"); ++expert) {
            gated(fmt::format("mlp.experts.{}", expert), hidden);
        }
        gated("mlp.shared_experts", size("n_shared_experts") * hidden);
    }

    // Mixtral and LFM2 number the three matrices of a gated network.
    void numbered(const std::string &name, uint64_t hidden) {
        linear(name + ".w1", width_, hidden);
        linear(name + ".w2", hidden, width_);
        linear(name + ".w3", width_, hidden);
    }

    void hyper_connection(const std::string &name, bool injects = true) {
        const uint64_t streams = size("hc_count");
        const auto gain = static_cast<double>(streams); // by which the products are divided
        norm(name + ".hc_norm", streams * width_, 2);
        linear(name + ".input_mix_weight_down", streams * width_, size("hc_lowrank"), false,
               gain / 2);
        linear(name + ".input_mix_weight_up", size("hc_lowrank"), streams * width_);
        if (injects) {
            linear(name + ".block_inject_weight", streams * width_, streams, false, gain / 2);
        }
    }

    void qwen4_layer(uint64_t layer) {
        hyper_connection("attn_hyper_connection");
        if (layer_type(layer) == "linear_attention") {
            delta_net();
        } else {
            const uint64_t head = size("indexer_head_dim");
            attention(true, false);
            linear("self_attn.indexer.index_qk_proj", width_, (size("indexer_n_heads") + 1) * head);
            norm("self_attn.indexer.q_layernorm", head);
            norm("self_attn.indexer.k_layernorm", head);
        }
        hyper_connection("mlp_hyper_connection");
        feed_forward(false);
        for (const JsonNode &number : config_["ple_layer_ids"].members()) {
            if (number.size() == layer + 1) {
                ngram_embedding();
            }
        }
    }

    // The heads have a prime number of rows each, and the table is padded to a round number. So
    // the configuration must pad it to just this many.
    void ngram_embedding() {
        const uint64_t rows = size("make_ngram_vocab_size_divisible_by");
        const uint64_t parts = size("split_ngram_parts");
        const uint64_t embedded = size("ple_embed_dim");
        const uint64_t heads = (size("ngram_size") - 1) * size("heads_per_ngram");
        for (uint64_t part = 0; part < parts; ++part) {
            add(fmt::format("ple.ple_embedding.ngram_embedding.shard_{}.weight", part),
                {rows / parts, embedded / heads}, 0, 1.7);
        }
        const uint64_t all = size("hc_count") * width_;
        const uint64_t taps = size("ple_conv_kernel_size");
        linear("ple.key_proj", embedded, all);
        linear("ple.value_proj", embedded, width_);
        for (const char *name : {"ple.norm_key", "ple.norm_query", "ple.norm_conv"}) {
            norm(name, all);
        }
        matrices("ple.conv1d.weight", {all, 1, taps}, taps);
    }

    void lfm2_layer(uint64_t layer) {
        norm("operator_norm", width_);
        if (layer_type(layer) == "conv") {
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
        if (!is("lfm2_moe") || layer < count("num_dense_layers")) {
            numbered("feed_forward", size("intermediate_size"));
            return;
        }
        router("feed_forward.gate", "feed_forward.expert_bias", size("num_experts"));
        for (uint64_t expert = 0; expert < size("num_experts"); ++expert) {
            numbered(fmt::format("feed_forward.experts.{}", expert), size("moe_intermediate_size"));
        }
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
        } else if (is("phi3") || is_dense_glm4()) {
            linear("mlp.gate_up_proj", width_, 2 * size("intermediate_size"));
            linear("mlp.down_proj", size("intermediate_size"), width_);
        } else if (is("mixtral") || is("minimax")) {
            linear("block_sparse_moe.gate", width_, size("num_local_experts"));
            if (is("minimax")) {
                add("block_sparse_moe.e_score_correction_bias", {size("num_local_experts")}, 0,
                    0.1);
            }
            for (uint64_t expert = 0; expert < size("num_local_experts"); ++expert) {
                numbered(fmt::format("block_sparse_moe.experts.{}", expert),
                         size("intermediate_size"));
            }
        } else if (is("qwen3_moe")) {
            linear("mlp.gate", width_, size("num_experts"));
            for (uint64_t expert = 0; expert < size("num_experts"); ++expert) {
                gated(fmt::format("mlp.experts.{}", expert), size("moe_intermediate_size"));
            }
        } else if (is("qwen3_5_moe") || is("qwen3_next") || has_streams()) {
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
