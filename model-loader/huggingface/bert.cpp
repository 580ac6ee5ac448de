// Translates BERT, RoBERTa with its multilingual forms, and Nomic's BERT. The defaults are those of
// transformers' configuration classes.
#include "architecture.hpp"
#include "sentence_modules.hpp"
#include "tensor_views.hpp"

namespace backplane::huggingface {
namespace {

struct BertSizes {
    uint32_t layers;
    uint32_t context;
    uint32_t width;
    uint32_t hidden;
    uint32_t heads;
    double epsilon;
};

void set_bert_sizes(const BertSizes &sizes, const Keys &keys) {
    keys.set("block_count", sizes.layers);
    keys.set("context_length", sizes.context);
    keys.set("embedding_length", sizes.width);
    keys.set("feed_forward_length", sizes.hidden);
    keys.set("attention.head_count", sizes.heads);
    keys.set("attention.layer_norm_epsilon", static_cast<float>(sizes.epsilon));
    keys.set("attention.causal", false);
}

// Adds what all three have around their layers. The heads for pretraining are of no use here.
Architecture with_bert_ends(const JsonNode &config, const Keys &keys,
                            std::vector<TensorRule> rules) {
    keys.metadata.set("tokenizer.ggml.token_type_count", config["type_vocab_size"].size_or(2));
    rules.insert(rules.end(), {
                                  {"embeddings.word_embeddings", "token_embd"},
                                  {"embeddings.token_type_embeddings", "token_types"},
                                  {"embeddings.LayerNorm", "token_embd_norm"},
                                  {"pooler.dense", "cls"},
                                  {"classifier", "cls.output"},
                                  {"classifier.dense", "cls"},
                                  {"classifier.out_proj", "cls.output"},
                              });
    return {.tensors = std::move(rules),
            .buffers = {".position_ids", ".token_type_ids", ".inv_freq"},
            .unused_modules = {"cls.", "lm_head.", "pooler."}};
}

// The positions of a text begin at row `first_position` of their table.
Architecture bert_from(const JsonNode &config, const Keys &keys, uint32_t first_position) {
    config["is_decoder"].require_default(false);
    config["add_cross_attention"].require_default(false);
    if (const JsonNode kind = config["position_embedding_type"];
        kind.text_or("absolute") != "absolute") {
        throw kind.unsupported("these models run with absolute positions");
    }
    const JsonNode activation = config["hidden_act"];
    if (const std::string name = activation.text_or("gelu");
        name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") {
        keys.set("hidden_activation", "gelu_pytorch_tanh");
    } else if (name != "gelu") {
        throw activation.unsupported("these models run with gelu or gelu_new");
    }
    const JsonNode positions = config["max_position_embeddings"];
    if (positions.size_or(512) <= first_position) {
        throw positions.must_be(fmt::format("above {}, the first position", first_position));
    }
    const uint32_t context = positions.size_or(512) - first_position;
    set_bert_sizes({.layers = config["num_hidden_layers"].size(),
                    .context = context,
                    .width = config["hidden_size"].size(),
                    .hidden = config["intermediate_size"].size(),
                    .heads = config["num_attention_heads"].size(),
                    .epsilon = config["layer_norm_eps"].positive_number_or(1e-12)},
                   keys);
    return with_bert_ends(
        config, keys,
        {
            {"embeddings.position_embeddings", "position_embd",
             [=](Tensor table) { return row_range(std::move(table), first_position, context); }},
            {"encoder.layer.*.attention.self.query", "blk.*.attn_q"},
            {"encoder.layer.*.attention.self.key", "blk.*.attn_k"},
            {"encoder.layer.*.attention.self.value", "blk.*.attn_v"},
            {"encoder.layer.*.attention.output.dense", "blk.*.attn_output"},
            {"encoder.layer.*.attention.output.LayerNorm", "blk.*.attn_output_norm"},
            {"encoder.layer.*.intermediate.dense", "blk.*.ffn_up"},
            {"encoder.layer.*.output.dense", "blk.*.ffn_down"},
            {"encoder.layer.*.output.LayerNorm", "blk.*.layer_output_norm"},

            // Google's own checkpoints have TensorFlow's names for a norm's gain and bias.
            {"embeddings.LayerNorm.gamma", "token_embd_norm.weight"},
            {"embeddings.LayerNorm.beta", "token_embd_norm.bias"},
            {"encoder.layer.*.attention.output.LayerNorm.gamma", "blk.*.attn_output_norm.weight"},
            {"encoder.layer.*.attention.output.LayerNorm.beta", "blk.*.attn_output_norm.bias"},
            {"encoder.layer.*.output.LayerNorm.gamma", "blk.*.layer_output_norm.weight"},
            {"encoder.layer.*.output.LayerNorm.beta", "blk.*.layer_output_norm.bias"},
        });
}

Rearrange third_of_rows(uint64_t third) {
    return [=](const Tensor &joined) {
        return row_range(joined, third * (row_count(joined) / 3), row_count(joined) / 3);
    };
}

// Dynamic scaling begins only beyond the trained length, which no text may exceed here.
void set_nomic_rope(const JsonNode &config, const Keys &keys) {
    const JsonNode rope = config["rope_parameters"];
    if (const std::string type = rope["rope_type"].text_or("default");
        type != "default" && type != "dynamic") {
        throw rope["rope_type"].unsupported("these models run with plain RoPE");
    }
    config["rotary_emb_interleaved"].require_default(false);
    if (const JsonNode share = config["rotary_emb_fraction"]; share && share.number(0, 1) != 1) {
        throw share.unsupported("these models rotate whole heads");
    }
    const double base = rope["rope_theta"].positive_number_or(
        config["rope_theta"].positive_number_or(config["rotary_emb_base"].positive_number_or(1e3)));
    keys.set("rope.freq_base", static_cast<float>(base));
}

} // namespace

Architecture translate_bert(const JsonNode &config, const Keys &keys) {
    Architecture architecture = bert_from(config, keys, 0);
    if (classifies_texts(config)) { // Only this family's classifier reads the pooler.
        std::erase(architecture.unused_modules, "pooler.");
    }
    return architecture;
}

Architecture translate_roberta(const JsonNode &config, const Keys &keys) {
    const JsonNode padding = config["pad_token_id"];
    return bert_from(config, keys, 1 + (padding ? padding.token_id() : 1));
}

// Nomic's own code has GPT-2's names for the settings, and transformers has BERT's.
Architecture translate_nomic_bert(const JsonNode &config, const Keys &keys) {
    const auto either = [&](std::string_view common, std::string_view own) {
        return config[config[common] ? common : own];
    };
    config["prenorm"].require_default(false);
    config["causal"].require_default(false);
    if (const JsonNode period = config["moe_every_n_layers"]; period && !period.is_index_below(1)) {
        throw period.unsupported("these models run without experts");
    }
    const JsonNode activation = either("hidden_act", "activation_function");
    if (const std::string name = activation.text_or("silu"); name != "silu" && name != "swiglu") {
        throw activation.unsupported("these models run with swiglu");
    }
    set_bert_sizes(
        {.layers = either("num_hidden_layers", "n_layer").size(),
         .context = either("max_trained_positions", "max_position_embeddings").size_or(2048),
         .width = either("hidden_size", "n_embd").size(),
         .hidden = either("intermediate_size", "n_inner").size(),
         .heads = either("num_attention_heads", "n_head").size(),
         .epsilon = either("layer_norm_eps", "layer_norm_epsilon").positive_number_or(1e-12)},
        keys);
    if (const JsonNode size = config["head_dim"]) {
        keys.set("attention.key_length", size.size());
    }
    set_nomic_rope(config, keys);
    return with_bert_ends(config, keys,
                          {
                              {"emb_ln", "token_embd_norm"},
                              {"encoder.layers.*.attn.Wqkv", "blk.*.attn_q", third_of_rows(0)},
                              {"encoder.layers.*.attn.Wqkv", "blk.*.attn_k", third_of_rows(1)},
                              {"encoder.layers.*.attn.Wqkv", "blk.*.attn_v", third_of_rows(2)},
                              {"encoder.layers.*.attn.out_proj", "blk.*.attn_output"},
                              {"encoder.layers.*.norm1", "blk.*.attn_output_norm"},
                              {"encoder.layers.*.mlp.fc11", "blk.*.ffn_up"},
                              {"encoder.layers.*.mlp.fc12", "blk.*.ffn_gate"},
                              {"encoder.layers.*.mlp.fc2", "blk.*.ffn_down"},
                              {"encoder.layers.*.norm2", "blk.*.layer_output_norm"},
                          });
}

} // namespace backplane::huggingface
