// Translates GPT2LMHeadModel. The defaults are those of transformers' GPT2Config.
#include "architecture.hpp"
#include "tensor_views.hpp"

namespace backplane::huggingface {

Architecture translate_gpt2(const JsonNode &config, const Keys &keys) {
    // These are three spellings of GELU's approximation by tanh.
    const JsonNode activation = config["activation_function"];
    if (const std::string name = activation.text_or("gelu_new");
        name != "gelu_new" && name != "gelu_fast" && name != "gelu_pytorch_tanh") {
        throw activation.unsupported("gpt2 models run with gelu_new");
    }
    config["scale_attn_weights"].require_default(true);
    config["scale_attn_by_inverse_layer_idx"].require_default(false);
    config["add_cross_attention"].require_default(false);

    // Transformers also takes the names that other models have, and prefers them.
    const auto either = [&](std::string_view common, std::string_view own) {
        return config[config[common] ? common : own];
    };
    const uint32_t width = either("hidden_size", "n_embd").size();
    keys.set("block_count", either("num_hidden_layers", "n_layer").size());
    keys.set("context_length", either("max_position_embeddings", "n_positions").size_or(1024));
    keys.set("embedding_length", width);
    keys.set("feed_forward_length", config["n_inner"].size_or(4 * width));
    keys.set("attention.head_count", either("num_attention_heads", "n_head").size());
    keys.set("attention.layer_norm_epsilon",
             static_cast<float>(config["layer_norm_epsilon"].positive_number_or(1e-5)));

    return {
        // The layers' matrices are Conv1D modules, which store a row for each input.
        .tensors =
            {
                {"wte", "token_embd"},
                {"wpe", "position_embd"},
                {"h.*.ln_1", "blk.*.attn_norm"},
                {"h.*.attn.c_attn", "blk.*.attn_qkv", transposed},
                {"h.*.attn.c_proj", "blk.*.attn_output", transposed},
                {"h.*.ln_2", "blk.*.ffn_norm"},
                {"h.*.mlp.c_fc", "blk.*.ffn_up", transposed},
                {"h.*.mlp.c_proj", "blk.*.ffn_down", transposed},
                {"ln_f", "output_norm"},
                {"lm_head", "output"},
            },
        .buffers = {".attn.bias", ".attn.masked_bias"},
        .ties_embeddings = true,
    };
}

} // namespace backplane::huggingface
