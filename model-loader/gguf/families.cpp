#include "families.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include <fmt/format.h>

#include "expert_gating.hpp"
#include "file_error.hpp"
#include "tensor_layouts.hpp"
#include "text_steps.hpp"
#include "yarn.hpp"

namespace backplane {
namespace {

// ---- Reading a file ----------------------------------------------------------------------------

std::string architecture_name(const Metadata &metadata) {
    return metadata.find<std::string>("general.architecture").value_or("");
}

bool is_tokenizer_key(std::string_view key) {
    return key.starts_with("tokenizer.");
}

// In this file, all keys but the tokenizer's are written without the name of the architecture.
std::string full_key(const Model &model, std::string_view key) {
    return is_tokenizer_key(key) ? std::string(key)
                                 : fmt::format("{}.{}", architecture_name(model.metadata), key);
}

bool has_key(const Model &model, std::string_view key) {
    return model.metadata.contains(full_key(model, key));
}

template <class T>
T value_of(const Model &model, std::string_view key) { // or else zero, or an empty string
    return model.metadata.find<T>(full_key(model, key)).value_or(T());
}

std::optional<uint32_t> id_of_token(const Model &model, std::string_view text) {
    if (has_key(model, "tokenizer.ggml.tokens")) {
        const StringList &tokens = model.metadata.get_strings("tokenizer.ggml.tokens");
        for (uint32_t id = 0; id < tokens.size(); ++id) {
            if (tokens[id] == text) {
                return id;
            }
        }
    }
    return std::nullopt;
}

// Returns 0 if the model has no matrix of that name.
uint64_t rows_of_matrix(const Model &model, std::string_view name) {
    const Tensor *matrix = model.find_tensor(name);
    return matrix && matrix->shape.size() == 2 ? matrix->shape[1] : 0;
}

// ---- Conditions under which a fact holds -------------------------------------------------------

// Ollama keeps the encoders of images and sound in the file of the language model.
bool has_towers(const Model &model) {
    return std::ranges::any_of(model.tensors, [](const Tensor &tensor) {
        return tensor.name.starts_with("v.") || tensor.name.starts_with("a.") ||
               tensor.name.starts_with("mm.") || tensor.name.starts_with("model.vision_tower.");
    });
}

// A vocabulary that comes from a tokenizer.json has its steps spelled out, and needs no repair.
bool is_converted(const Metadata &metadata, std::string_view kind) {
    return metadata.find<std::string>("tokenizer.ggml.model") == kind &&
           !metadata.contains(text_steps_key);
}

bool has_sentencepiece(const Model &model) {
    return is_converted(model.metadata, "llama");
}

bool has_unused_merges(const Model &model) {
    return has_sentencepiece(model) && has_key(model, "tokenizer.ggml.merges");
}

bool has_gemma4_tokenizer(const Model &model) {
    return is_converted(model.metadata, "gemma4");
}

bool has_byte_level_bpe(const Model &model) {
    return is_converted(model.metadata, "gpt2");
}

// Files from before May 2024 name none, and Ollama writes "default" for one that it does not know.
bool lacks_pre_tokenizer(const Model &model) {
    const auto name = value_of<std::string>(model, "tokenizer.ggml.pre");
    return has_byte_level_bpe(model) && (name.empty() || name == "default");
}

bool is_early_llama3(const Model &model) {
    return lacks_pre_tokenizer(model) &&
           (id_of_token(model, "<|begin_of_text|>") || id_of_token(model, "<|eot_id|>"));
}

bool is_early_llama3_without_end_of_turn(const Model &model) {
    if (!is_early_llama3(model) || !id_of_token(model, "<|eot_id|>")) {
        return false;
    }
    const auto eos = model.metadata.find<uint32_t>("tokenizer.ggml.eos_token_id");
    return !eos || eos == id_of_token(model, "<|end_of_text|>");
}

bool is_dense(const Model &model) {
    return !model.find_tensor("blk.0.ffn_gate_inp.weight");
}

// Ollama divides the width among the heads, even where the model gives its heads another size.
bool rotates_share_of_width(const Model &model) {
    return has_key(model, "attention.key_length") &&
           uint64_t{value_of<uint32_t>(model, "rope.dimension_count")} *
                   value_of<uint32_t>(model, "attention.head_count") ==
               value_of<uint64_t>(model, "embedding_length");
}

bool has_heads_of_another_size(const Model &model) {
    const uint64_t rows = rows_of_matrix(model, "blk.0.attn_q.weight");
    return rows != 0 && rows != value_of<uint64_t>(model, "embedding_length");
}

bool has_grouped_queries(const Model &model) {
    return rows_of_matrix(model, "blk.0.attn_k.weight") <
           rows_of_matrix(model, "blk.0.attn_q.weight");
}

bool declares_local_layers(const Model &model) {
    const std::string key = full_key(model, "attention.sliding_window_pattern");
    const Value *pattern = model.metadata.find_value(key);
    if (pattern && pattern->is_array) {
        return std::ranges::any_of(pattern->numbers, [](std::byte b) { return b != std::byte{0}; });
    }
    return pattern && model.metadata.get<uint32_t>(key) != 1;
}

bool declares_scaling(const Model &model) {
    const auto type = value_of<std::string>(model, "rope.scaling.type");
    return type == "linear" || type == "yarn";
}

bool has_scaling_factor(const Model &model) {
    return has_key(model, "rope.scaling.factor");
}

bool has_original_context(const Model &model) {
    return has_key(model, "rope.scaling.original_context_length");
}

bool has_factor_for_yarn(const Model &model) {
    const auto type = value_of<std::string>(model, "rope.scaling.type");
    return has_scaling_factor(model) && (type.empty() || type == "yarn");
}

// Ollama writes the key even where the model has no scaling.
bool declares_plain_rope(const Model &model) {
    const auto type = value_of<std::string>(model, "rope.scaling.type");
    return has_key(model, "rope.scaling.type") && (type.empty() || type == "default");
}

// Converters copy OLMo 3's attention_factor, which includes YaRN's own scale, to one of two keys.
bool has_whole_yarn_scale(const Model &model) {
    return has_byte_level_bpe(model) && has_factor_for_yarn(model) &&
           (has_key(model, "rope.scaling.attn_factor") ||
            has_key(model, "rope.scaling.yarn_attn_factor"));
}

bool has_base(const Model &model) {
    return has_key(model, "rope.freq_base");
}

bool has_long_rope(const Model &model) {
    return model.find_tensor("rope_factors_long.weight") != nullptr;
}

bool embeds_for_each_layer(const Model &model) {
    return model.find_tensor("per_layer_token_embd.weight") != nullptr;
}

template <uint32_t Count>
bool has_layers(const Model &model) {
    return value_of<uint32_t>(model, "block_count") == Count;
}

template <uint32_t Count>
bool has_so_many_experts(const Model &model) {
    return value_of<uint32_t>(model, "expert_count") == Count;
}

// Only routers that use the sigmoid have these, and GLM-4.7-Flash's first files do not say so.
bool has_choice_biases(const Model &model) {
    return std::ranges::any_of(model.tensors, [](const Tensor &tensor) {
        return tensor.name.ends_with(".exp_probs_b.bias");
    });
}

// Files from before October 2025 do not say that DeepSeek V2 and V3 choose experts by groups.
bool is_deepseek_v2(const Model &model) {
    return has_layers<60>(model) && has_so_many_experts<160>(model);
}

bool is_deepseek_v3(const Model &model) {
    return has_layers<61>(model) && has_so_many_experts<256>(model);
}

// Each version of Ollama's converter has left at least one of these traces.
bool is_ollamas_gemma3(const Model &model) {
    constexpr std::string_view traces[] = {
        "mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base",
        "tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"};
    return std::ranges::any_of(traces, [&](auto key) { return has_key(model, key); }) ||
           has_towers(model) || !has_key(model, "attention.layer_norm_rms_epsilon");
}

// The 4B, 12B and 27B. Their first files declare a shorter context than the models have.
bool is_ollamas_large_gemma3(const Model &model) {
    return is_ollamas_gemma3(model) &&
           (value_of<uint32_t>(model, "context_length") >= 131072 || has_layers<34>(model) ||
            has_layers<48>(model) || has_layers<62>(model));
}

// This file has Gemma 2's cap on the logits, which the model does not have.
bool is_ollamas_gemma3_1b(const Model &model) {
    return is_ollamas_gemma3(model) && has_layers<26>(model);
}

bool is_lfm2_colbert(const Model &model) {
    return model.find_tensor("dense_2.weight") != nullptr;
}

// ---- Values that depend on the file ------------------------------------------------------------

// The 27B models of Gemma 2 and 3 scale their scores by this, and not by the size of a head.
Value scale_by_share_of_width(const Model &model) {
    return Value::of(std::sqrt(value_of<float>(model, "attention.head_count") /
                               value_of<float>(model, "embedding_length")));
}

Value whole_head(const Model &model) {
    return Value::of(value_of<uint32_t>(model, "attention.key_length"));
}

Value global_base(const Model &model) {
    return Value::of(value_of<float>(model, "rope.freq_base"));
}

Value scale_beyond_yarns(const Model &model) {
    const float whole = std::max(value_of<float>(model, "rope.scaling.attn_factor"),
                                 value_of<float>(model, "rope.scaling.yarn_attn_factor"));
    const double own = yarn_scale(value_of<float>(model, "rope.scaling.factor"));
    return Value::of(static_cast<float>(whole / own));
}

Value llama3_end_of_turn(const Model &model) {
    return Value::of(id_of_token(model, "<|eot_id|>").value());
}

// Gemma has no turn for the system, whose message opens the user's first turn.
constexpr std::string_view gemma3_template = R"(
{{- bos_token }}
{%- set has_system = messages and messages[0].role == 'system' %}
{%- for turn in messages[1 if has_system else 0:] %}
    {{- '<start_of_turn>' + ('model' if turn.role == 'assistant' else turn.role) + '\n' }}
    {%- if has_system and loop.first %}{{ messages[0].content + '\n\n' }}{% endif %}
    {{- turn.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %})";

// ---- The table ---------------------------------------------------------------------------------

using Condition = bool (*)(const Model &);

struct KeyFact {
    template <class T>
    KeyFact(std::string_view name, T given, Condition condition = nullptr)
        : key(name), when(condition) {
        if constexpr (std::is_invocable_v<T, const Model &>) {
            value = given;
        } else {
            value = [given](const Model &) { return Value::of(given); };
        }
    }

    std::string_view key;
    std::function<Value(const Model &)> value;
    Condition when; // null for always
};

struct RequiredKey {
    std::string_view key;
    Condition when = nullptr;
};

struct Family {
    std::vector<std::string_view> names; // of architectures
    std::string_view ollamas_name;       // for the first of them

    std::vector<OtherName> other_keys;
    std::vector<KeyFact> defaults;     // for keys that the file lacks
    std::vector<KeyFact> corrections;  // whatever the file says, in this order
    std::vector<RequiredKey> required; // whose absence would otherwise pass for a plain model

    std::vector<OtherName> other_tensors;
    std::vector<void (*)(Model &)> layouts; // see tensor_layouts.hpp

    bool markers_swallow_spaces = false;
};

const std::vector<Family> &known_families() {
    static const std::vector<Family> table = {
        {.names = {"llama"},
         .defaults = {{"rope.freq_base", 1e4f, is_dense}, {"expert_weights_norm", true}},
         .corrections = {{"rope.dimension_count", whole_head, rotates_share_of_width},
                         {"tokenizer.ggml.eos_token_id", llama3_end_of_turn,
                          is_early_llama3_without_end_of_turn},
                         {"tokenizer.ggml.pre", "llama-bpe", is_early_llama3}},
         .layouts = {split_attention_matrices}},
        {.names = {"mistral3"},
         .other_keys = {{"rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"},
                        {"rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"},
                        {"rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier"},
                        {"rope.scaling_beta", "attention.temperature_scale"}},
         .corrections = {{"rope.dimension_count", whole_head, rotates_share_of_width},
                         {"rope.scaling.type", "none", declares_plain_rope},
                         {"tokenizer.ggml.pre", "tekken", lacks_pre_tokenizer}},
         .layouts = {split_attention_matrices}},
        {.names = {"granite", "granitemoe"},
         .defaults = {{"expert_weights_norm", true}},
         .required =
             {{"attention.scale"}, {"embedding_scale"}, {"residual_scale"}, {"logit_scale"}},
         .layouts = {split_attention_matrices}},
        {.names = {"granitehybrid"},
         .defaults = {{"expert_weights_norm", true}},
         .required = {{"attention.scale"},
                      {"embedding_scale"},
                      {"residual_scale"},
                      {"logit_scale"},
                      {"rope.scaling.finetuned"}}},
        {.names = {"nemotron_h_moe", "nemotron_h"},
         .ollamas_name = "nemotron_h_omni",
         .other_keys = {{"attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"}},
         .defaults = {{"expert_gating_func", sigmoid_gating}, {"expert_weights_norm", true}},
         .corrections = {{"tokenizer.ggml.pre", "tekken", lacks_pre_tokenizer}},
         .required = {{"attention.key_length"}},
         .other_tensors = {{"ffn_latent_in", "ffn_latent_down"},
                           {"ffn_latent_out", "ffn_latent_up"}}},
        {.names = {"deepseek2"},
         .ollamas_name = "glm4moelite",
         .defaults = {{"expert_gating_func", sigmoid_gating, has_choice_biases},
                      {"expert_weights_norm", false},
                      {"expert_group_count", 8U, is_deepseek_v2},
                      {"expert_group_count", 8U, is_deepseek_v3},
                      {"expert_group_used_count", 3U, is_deepseek_v2},
                      {"expert_group_used_count", 4U, is_deepseek_v3}},
         .corrections = {{"rope.scaling.type", "none", declares_plain_rope}},
         .required = {{"attention.key_length"}, {"rope.dimension_count"}},
         .layouts = {split_latent_matrices}},
        {.names = {"glm4moe", "minimax-m2"},
         .defaults = {{"expert_gating_func", sigmoid_gating}, {"expert_weights_norm", true}},
         .required = {{"rope.dimension_count"}},
         .layouts = {split_attention_matrices}},
        {.names = {"olmo2"},
         .ollamas_name = "olmo3",
         .defaults = {{"rope.freq_base_swa", global_base, has_base},
                      {"attention.sliding_window_pattern", 4U}},
         .corrections = {{"rope.scaling.attn_factor", scale_beyond_yarns, has_whole_yarn_scale},
                         {"tokenizer.ggml.pre", "dbrx", lacks_pre_tokenizer}},
         .layouts = {split_attention_matrices}},
        {.names = {"glm4"},
         .required = {{"rope.dimension_count"}},
         .layouts = {split_attention_matrices}},
        {.names = {"lfm2", "lfm2moe"},
         .defaults = {{"attention.causal", false, is_lfm2_colbert},
                      {"expert_gating_func", sigmoid_gating},
                      {"expert_weights_norm", true}},
         .corrections = {{"tokenizer.ggml.pre", "lfm2", lacks_pre_tokenizer}}},
        {.names = {"qwen2", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"},
         .other_keys = {{"norm_top_k_prob", "expert_weights_norm"}},
         .defaults = {{"expert_weights_norm", true}},
         .corrections = {{"tokenizer.ggml.pre", "qwen2", lacks_pre_tokenizer}},
         .layouts = {split_attention_matrices}},
        {.names = {"qwen3next"},
         .other_keys = {{"norm_top_k_prob", "expert_weights_norm"}},
         .defaults = {{"expert_weights_norm", true}, {"ssm.v_head_reordered", false}},
         .corrections = {{"tokenizer.ggml.pre", "qwen2", lacks_pre_tokenizer}},
         .required = {{"attention.key_length"}, {"rope.dimension_count"}},
         .other_tensors = {{"ssm_dt", "ssm_dt.bias"}},
         .layouts = {split_delta_net_matrices}},
        {.names = {"qwen35", "qwen35moe"},
         .other_keys = {{"norm_top_k_prob", "expert_weights_norm"}},
         .defaults = {{"expert_weights_norm", true}, {"ssm.v_head_reordered", true}},
         .corrections = {{"tokenizer.ggml.pre", "qwen35", lacks_pre_tokenizer}},
         .required = {{"attention.key_length"}, {"rope.dimension_count"}},
         .other_tensors = {{"ssm_dt", "ssm_dt.bias"}}},
        {.names = {"qwen4exp"},
         .defaults = {{"expert_weights_norm", true},
                      {"ssm.v_head_reordered", true},
                      {"ssm.sigmoid_gate", true}},
         .corrections = {{"tokenizer.ggml.pre", "qwen35", lacks_pre_tokenizer}},
         .required = {{"attention.key_length"}, {"rope.dimension_count"}},
         .layouts = {split_qwen4_matrices}},
        {.names = {"gemma2"},
         .defaults = {{"rope.freq_base", 1e4f},
                      {"attention.sliding_window", 4096U},
                      {"attention.sliding_window_pattern", 2U},
                      {"attention.scale", scale_by_share_of_width, has_layers<46>},
                      {"attn_logit_softcapping", 50.0f},
                      {"final_logit_softcapping", 30.0f},
                      {"tokenizer.ggml.add_space_prefix", false, has_sentencepiece}},
         .layouts = {split_attention_matrices}},
        {.names = {"gemma3", "gemma-embedding"},
         .other_keys = {{"rope.global.freq_base", "rope.freq_base"},
                        {"rope.local.freq_base", "rope.freq_base_swa"},
                        {"rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"},
                        {"rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"}},
         .defaults = {{"rope.freq_base", 1e6f},
                      {"rope.freq_base_swa", 1e4f},
                      {"rope.scaling.factor", 8.0f, is_ollamas_large_gemma3},
                      {"attention.layer_norm_rms_epsilon", 1e-6f},
                      {"attention.sliding_window_pattern", 6U},
                      {"attention.scale", scale_by_share_of_width, has_layers<62>},
                      {"tokenizer.ggml.add_space_prefix", false, has_sentencepiece},
                      {"tokenizer.chat_template", gemma3_template, is_ollamas_gemma3}},
         .corrections = {{"final_logit_softcapping", 0.0f, is_ollamas_gemma3_1b}},
         .layouts = {split_attention_matrices, drop_tokens_without_embeddings}},
        {.names = {"gemma4", "gemma4-assistant"},
         .other_keys = {{"rope.local.freq_base", "rope.freq_base_swa"}},
         .defaults = {{"rope.freq_base", 1e6f},
                      {"rope.freq_base_swa", 1e4f},
                      {"attention.layer_norm_rms_epsilon", 1e-6f},
                      {"expert_weights_norm", true}},
         .corrections = {{"tokenizer.ggml.model", "gemma4", has_unused_merges}},
         .required = {{"attention.key_length"},
                      {"attention.key_length_swa"},
                      {"attention.sliding_window_pattern"},
                      {"embedding_length_per_layer_input", embeds_for_each_layer}},
         .other_tensors = {{"ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale"},
                           {"layer_scalar", "layer_output_scale.weight"},
                           {"attn_post_norm", "post_attention_norm"},
                           {"ffn_pre_norm", "ffn_norm"},
                           {"ffn_pre_norm_2", "pre_ffw_norm_2"},
                           {"ffn_post_norm", "post_ffw_norm"},
                           {"ffn_post_norm_1", "post_ffw_norm_1"},
                           {"ffn_post_norm_2", "post_ffw_norm_2"}}},
        {.names = {"gpt-oss"},
         .ollamas_name = "gptoss",
         .defaults = {{"rope.scaling.type", "yarn", has_scaling_factor},
                      {"rope.scaling.yarn_truncate", false},
                      {"attention.sliding_window_pattern", 2U},
                      {"expert_weights_norm", true}},
         .corrections = {{"tokenizer.ggml.pre", "gpt-4o", has_byte_level_bpe}},
         .required = {{"attention.sliding_window"},
                      {"rope.scaling.factor", has_original_context},
                      {"rope.scaling.original_context_length", has_factor_for_yarn}},
         .other_tensors = {{"attn_out", "attn_output"},
                           {"attn_sinks", "attn_sinks.weight"},
                           {"ffn_norm", "post_attention_norm"}},
         .layouts = {split_attention_matrices, split_alternating_experts}},
        {.names = {"phi3"},
         .defaults = {{"rope.freq_base", 1e4f}},
         .required = {{"rope.scaling.original_context_length", has_long_rope},
                      {"rope.scaling.attn_factor", has_long_rope}},
         .markers_swallow_spaces = true},
        {.names = {"smollm3"},
         .corrections = {{"tokenizer.ggml.pre", "smaug-bpe", lacks_pre_tokenizer}},
         .layouts = {split_attention_matrices}},
        {.names = {"bert", "nomic-bert"}, .layouts = {split_attention_matrices}},
        {.names = {"gpt2"}, .corrections = {{"tokenizer.ggml.pre", "gpt-2", lacks_pre_tokenizer}}},
    };
    return table;
}

// These hold for every family, after its own facts.
const Family &common_facts() {
    static const Family facts = {
        .other_keys = {{"rope.scale_linear", "rope.scaling.factor"}},
        // Gemma 4 needs a BOS, though its first files say otherwise.
        .corrections = {{"tokenizer.ggml.add_bos_token", true, has_gemma4_tokenizer}},
        .required = {{"attention.key_length", has_heads_of_another_size},
                     {"attention.head_count_kv", has_grouped_queries},
                     {"attention.sliding_window", declares_local_layers},
                     {"rope.scaling.factor", declares_scaling}}};
    return facts;
}

// ---- Applying it -------------------------------------------------------------------------------

// An architecture that we do not run has no facts.
const Family &family_of(const Metadata &metadata) {
    static const Family unknown;
    const std::string name = architecture_name(metadata);
    for (const Family &family : known_families()) {
        if (std::ranges::count(family.names, name) != 0 ||
            (!name.empty() && name == family.ollamas_name)) {
            return family;
        }
    }
    return unknown;
}

void rename_architecture(Metadata &metadata, std::string_view name) {
    const std::string prefix = architecture_name(metadata) + ".";
    Metadata renamed;
    for (const auto &[key, value] : metadata.entries()) {
        renamed.set(key.starts_with(prefix) ? fmt::format("{}.{}", name, key.substr(prefix.size()))
                                            : key,
                    value);
    }
    renamed.set("general.architecture", name);
    metadata = std::move(renamed);
}

enum class KeyGroup { tokenizer, architecture };

void apply_key_facts(const Family &family, const Model &model, KeyGroup group, Metadata &keys) {
    const auto apply = [&](const KeyFact &fact) {
        if (is_tokenizer_key(fact.key) == (group == KeyGroup::tokenizer) &&
            (!fact.when || fact.when(model))) {
            keys.set(full_key(model, fact.key), fact.value(model));
        }
    };
    for (const KeyFact &fact : family.defaults) {
        if (!keys.contains(full_key(model, fact.key))) {
            apply(fact);
        }
    }
    std::ranges::for_each(family.corrections, apply);
}

} // namespace

void repair_gguf(Model &model) {
    const Family &family = family_of(model.metadata);
    if (!family.ollamas_name.empty() && architecture_name(model.metadata) == family.ollamas_name) {
        rename_architecture(model.metadata, family.names.front());
    }
    rename_layer_tensors(model, family.other_tensors);
    try {
        for (const auto rearrange : family.layouts) {
            rearrange(model);
        }
    } catch (const std::invalid_argument &error) {
        throw FileError(model.path, "{}; download or convert the model again", error.what());
    }
    for (const Family *facts : {&family, &common_facts()}) {
        apply_key_facts(*facts, model, KeyGroup::tokenizer, model.metadata);
    }
    if (has_towers(model)) {
        model.notices.emplace_back("it runs as text, without its towers for images or sound");
    }
}

Metadata architecture_keys(const Model &model) {
    Metadata keys;
    const std::string prefix = full_key(model, "");
    for (const auto &[key, value] : model.metadata.entries()) {
        if (key.starts_with(prefix)) {
            keys.set(key, value);
        }
    }
    const auto all_facts = {&family_of(model.metadata), &common_facts()};
    for (const Family *facts : all_facts) {
        for (const auto &[other, usual] : facts->other_keys) {
            if (has_key(model, other) && !has_key(model, usual)) {
                keys.set(full_key(model, usual),
                         *model.metadata.find_value(full_key(model, other)));
            }
        }
        apply_key_facts(*facts, model, KeyGroup::architecture, keys);
    }
    for (const Family *facts : all_facts) {
        for (const auto &[key, when] : facts->required) {
            if (!keys.contains(full_key(model, key)) && (!when || when(model))) {
                throw std::invalid_argument(
                    fmt::format("it lacks the key {}, and a guess would spoil its text; download "
                                "or convert it again",
                                full_key(model, key)));
            }
        }
    }
    return keys;
}

bool markers_swallow_spaces(const Metadata &metadata) {
    return family_of(metadata).markers_swallow_spaces && is_converted(metadata, "llama");
}

} // namespace backplane
