// Declares what it takes to put one of transformers' architectures into GGUF's terms.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "json_file.hpp"
#include "model.hpp"

namespace backplane::huggingface {

// Sets the hyperparameters of one architecture: "block_count" is "llama.block_count".
struct Keys {
    Metadata &metadata;
    std::string_view architecture;

    template <class T>
    void set(std::string_view key, T value) const {
        metadata.set(prefixed(key), std::move(value));
    }

    template <class T>
    T get(std::string_view key) const {
        return metadata.get<T>(prefixed(key));
    }

    bool has(std::string_view key) const { return metadata.contains(prefixed(key)); }

    std::string prefixed(std::string_view key) const {
        return std::string(architecture).append(".").append(key);
    }
};

using Rearrange = std::function<Tensor(Tensor)>;

// Names have * for the number of the layer, and leave out a final ".weight" or ".bias" that both
// have. With a second * for the number of an expert, the experts' matrices are stacked, and
// with shard_* they are set one below the other. A tensor
// that is split in two has two rules.
struct TensorRule {
    std::string name;
    std::string_view gguf_name;
    Rearrange rearrange; // empty if the two layouts agree
};

struct Architecture {
    std::vector<TensorRule> tensors;
    std::vector<std::string_view> buffers; // the endings of stored tensors that are not weights
    std::vector<std::string_view> unused_modules; // the beginnings of others that are left out
    std::vector<Tensor> derived_tensors;
    bool ties_embeddings = false; // unless config.json says

    // If this is above 0, the layers from this one on only draft further tokens.
    uint32_t first_drafting_layer = 0;

    void add(const std::vector<TensorRule> &rules) {
        tensors.insert(tensors.end(), rules.begin(), rules.end());
    }
};

// Each sets its hyperparameters, and refuses the settings that it cannot honour. Where a model has
// other towers too, `config` is that of its language model.
Architecture translate_bert(const JsonNode &config, const Keys &keys);
Architecture translate_deepseek_v2(const JsonNode &config, const Keys &keys);
Architecture translate_deepseek_v3(const JsonNode &config, const Keys &keys);
Architecture translate_eagle3(const JsonNode &config, const Keys &keys);
Architecture translate_gemma2(const JsonNode &config, const Keys &keys);
Architecture translate_gemma3(const JsonNode &config, const Keys &keys);
Architecture translate_gemma4(const JsonNode &config, const Keys &keys);
Architecture translate_gemma4_assistant(const JsonNode &config, const Keys &keys);
Architecture translate_gemma4_unified(const JsonNode &config, const Keys &keys);
Architecture translate_glm4(const JsonNode &config, const Keys &keys);
Architecture translate_glm4_moe(const JsonNode &config, const Keys &keys);
Architecture translate_glm4_moe_lite(const JsonNode &config, const Keys &keys);
Architecture translate_gpt2(const JsonNode &config, const Keys &keys);
Architecture translate_gpt_oss(const JsonNode &config, const Keys &keys);
Architecture translate_granite(const JsonNode &config, const Keys &keys);
Architecture translate_granite4(const JsonNode &config, const Keys &keys);
Architecture translate_granite_moe(const JsonNode &config, const Keys &keys);
Architecture translate_lfm2(const JsonNode &config, const Keys &keys);
Architecture translate_lfm2_moe(const JsonNode &config, const Keys &keys);
Architecture translate_llama(const JsonNode &config, const Keys &keys);
Architecture translate_minimax_m2(const JsonNode &config, const Keys &keys);
Architecture translate_ministral3(const JsonNode &config, const Keys &keys);
Architecture translate_mistral(const JsonNode &config, const Keys &keys);
Architecture translate_mistral3(const JsonNode &config, const Keys &keys);
Architecture translate_mixtral(const JsonNode &config, const Keys &keys);
Architecture translate_nemotron_h(const JsonNode &config, const Keys &keys);
Architecture translate_nomic_bert(const JsonNode &config, const Keys &keys);
Architecture translate_olmo2(const JsonNode &config, const Keys &keys);
Architecture translate_olmo3(const JsonNode &config, const Keys &keys);
Architecture translate_phi3(const JsonNode &config, const Keys &keys);
Architecture translate_qwen2(const JsonNode &config, const Keys &keys);
Architecture translate_qwen3(const JsonNode &config, const Keys &keys);
Architecture translate_qwen35(const JsonNode &config, const Keys &keys);
Architecture translate_qwen35_moe(const JsonNode &config, const Keys &keys);
Architecture translate_qwen3_moe(const JsonNode &config, const Keys &keys);
Architecture translate_qwen3_next(const JsonNode &config, const Keys &keys);
Architecture translate_qwen3_vl(const JsonNode &config, const Keys &keys);
Architecture translate_qwen3_vl_moe(const JsonNode &config, const Keys &keys);
Architecture translate_qwen4_exp(const JsonNode &config, const Keys &keys);
Architecture translate_roberta(const JsonNode &config, const Keys &keys);
Architecture translate_smollm3(const JsonNode &config, const Keys &keys);

// GGUF has several names for the models of these types.
std::string_view granite4_gguf_name(const JsonNode &config);
std::string_view nemotron_h_gguf_name(const JsonNode &config);

enum class TensorUse {
    language,
    other_tower, // for images or sound
    draft_head,  // for multi-token prediction
    none,        // such as a buffer
};

// Checkpoints have some prefixes or lack them, by the class that saved them.
std::string_view without_wrappers(std::string_view name);

TensorUse use_of(std::string_view name, const Architecture &architecture);

// Gives the tensors GGUF's names and layouts. All of them must be the language model's.
void translate_tensors(Model &model, const Architecture &architecture);

} // namespace backplane::huggingface
