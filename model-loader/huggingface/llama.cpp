// LlamaForCausalLM. The defaults are those of transformers' LlamaConfig.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "architecture.hpp"
#include "tensor_views.hpp"

namespace backplane::huggingface {
namespace {

// Llama 3 slows the rotations of long wavelength by `factor`, leaves the short ones, and blends
// those between. GGUF stores the outcome: one divisor for each pair's frequency.
Tensor llama3_frequency_divisors(const JsonNode &rope, double base, uint32_t head_size) {
    const double factor = rope["factor"].positive_number();
    const double low = rope["low_freq_factor"].positive_number();
    const double high = rope["high_freq_factor"].positive_number();
    const double trained_context = rope["original_max_position_embeddings"].size();
    if (high <= low) {
        throw rope["high_freq_factor"].must_be("greater than low_freq_factor");
    }
    std::vector<float> divisors;
    for (uint32_t i = 0; i < head_size; i += 2) {
        const double wavelength =
            2 * std::numbers::pi * std::pow(base, static_cast<double>(i) / head_size);
        const double kept =
            std::clamp((trained_context / wavelength - low) / (high - low), 0.0, 1.0);
        divisors.push_back(static_cast<float>(1 / ((1 - kept) / factor + kept)));
    }
    return make_vector("rope_freqs.weight", std::move(divisors));
}

// Transformers 5 gathers in rope_parameters what was rope_theta and rope_scaling before.
std::vector<Tensor> translate_rope(const JsonNode &config, uint32_t head_size, Metadata &metadata) {
    const JsonNode rope = config[config["rope_scaling"] ? "rope_scaling" : "rope_parameters"];
    const auto setting = [&](std::string_view key) { return rope[key] ? rope[key] : config[key]; };
    if (const JsonNode share = setting("partial_rotary_factor"); share.positive_number_or(1) != 1) {
        throw share.unsupported();
    }
    const double base = setting("rope_theta").positive_number_or(10000);
    metadata.set("llama.rope.freq_base", static_cast<float>(base));

    const JsonNode type = rope[rope["rope_type"] ? "rope_type" : "type"];
    if (type.text_or("default") == "default") {
        return {};
    }
    if (type.text() == "llama3") {
        return {llama3_frequency_divisors(rope, base, head_size)};
    }
    throw type.unsupported("the RoPE types known are default and llama3");
}

std::function<Tensor(Tensor)> interleave(uint64_t heads, uint64_t head_size) {
    return [=](Tensor matrix) {
        if (matrix.shape[1] != heads * head_size) {
            throw std::runtime_error(
                fmt::format("tensor {} has {} rows, but config.json gives it {} heads of {}; the "
                            "two are not of the same model",
                            matrix.name, matrix.shape[1], heads, head_size));
        }
        return with_interleaved_heads(std::move(matrix), head_size);
    };
}

} // namespace

Architecture translate_llama(const JsonNode &config, Metadata &metadata) {
    if (const JsonNode activation = config["hidden_act"];
        activation.text_or("silu") != "silu" && activation.text() != "swish") {
        throw activation.unsupported("llama models run with silu");
    }
    config["attention_bias"].require_default(false);
    config["mlp_bias"].require_default(false);
    config["rope_interleaved"].require_default(false);

    const uint32_t width = config["hidden_size"].size();
    const uint32_t heads = config["num_attention_heads"].size();
    const uint32_t kv_heads = config["num_key_value_heads"].size_or(heads);
    const uint32_t head_size = config["head_dim"].size_or(width / heads);
    if (head_size == 0 || head_size % 2 != 0) {
        throw config["head_dim"].must_be("even (it defaults to hidden_size / num_attention_heads)");
    }

    metadata.set("llama.block_count", config["num_hidden_layers"].size());
    metadata.set("llama.context_length", config["max_position_embeddings"].size_or(2048));
    metadata.set("llama.embedding_length", width);
    metadata.set("llama.feed_forward_length", config["intermediate_size"].size());
    metadata.set("llama.attention.head_count", heads);
    metadata.set("llama.attention.head_count_kv", kv_heads);
    std::vector<Tensor> rope_tensors = translate_rope(config, head_size, metadata);
    metadata.set("llama.attention.layer_norm_rms_epsilon",
                 static_cast<float>(config["rms_norm_eps"].positive_number_or(1e-6)));
    metadata.set("llama.attention.key_length", head_size);
    metadata.set("llama.attention.value_length", head_size);
    metadata.set("llama.vocab_size", config["vocab_size"].size());
    metadata.set("llama.rope.dimension_count", head_size);

    return {
        .tensor_prefix = "model.",
        .tensors =
            {
                {"embed_tokens", "token_embd"},
                {"layers.*.input_layernorm", "blk.*.attn_norm"},
                {"layers.*.self_attn.q_proj", "blk.*.attn_q", interleave(heads, head_size)},
                {"layers.*.self_attn.k_proj", "blk.*.attn_k", interleave(kv_heads, head_size)},
                {"layers.*.self_attn.v_proj", "blk.*.attn_v"},
                {"layers.*.self_attn.o_proj", "blk.*.attn_output"},
                {"layers.*.post_attention_layernorm", "blk.*.ffn_norm"},
                {"layers.*.mlp.gate_proj", "blk.*.ffn_gate"},
                {"layers.*.mlp.up_proj", "blk.*.ffn_up"},
                {"layers.*.mlp.down_proj", "blk.*.ffn_down"},
                {"norm", "output_norm"},
                {"lm_head", "output"},
            },
        .buffers = {".rotary_emb.inv_freq"},
        .derived_tensors = std::move(rope_tensors),
        .ties_embeddings = config["tie_word_embeddings"].flag_or(false),
    };
}

} // namespace backplane::huggingface
