#include "folder.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "draft_heads.hpp"
#include "safetensors.hpp"
#include "sentence_modules.hpp"
#include "tokenizer_files.hpp"

namespace backplane::huggingface {
namespace {

namespace fs = std::filesystem;

struct ModelType {
    std::string_view name;
    std::string_view gguf_name;
    Architecture (*translate)(const JsonNode &config, const Keys &keys);

    // Where this is set, it gives the name in place of `gguf_name`.
    std::string_view (*gguf_name_of)(const JsonNode &config) = nullptr;
};

constexpr ModelType model_types[] = {
    {"bert", "bert", translate_bert},
    {"camembert", "bert", translate_roberta},
    {"deepseek_v2", "deepseek2", translate_deepseek_v2},
    {"deepseek_v3", "deepseek2", translate_deepseek_v3},
    {"gemma2", "gemma2", translate_gemma2},
    {"gemma3", "gemma3", translate_gemma3},
    {"gemma3_text", "gemma3", translate_gemma3},
    {"gemma4", "gemma4", translate_gemma4},
    {"gemma4_assistant", "gemma4-assistant", translate_gemma4_assistant},
    {"gemma4_text", "gemma4", translate_gemma4},
    {"gemma4_unified", "gemma4", translate_gemma4_unified},
    {"gemma4_unified_assistant", "gemma4-assistant", translate_gemma4_assistant},
    {"gemma4_unified_text", "gemma4", translate_gemma4_unified},
    {"glm4", "glm4", translate_glm4},
    {"glm4_moe", "glm4moe", translate_glm4_moe},
    {"glm4_moe_lite", "deepseek2", translate_glm4_moe_lite},
    {"gpt2", "gpt2", translate_gpt2},
    {"gpt_oss", "gpt-oss", translate_gpt_oss},
    {"granite", "granite", translate_granite},
    {"granitemoe", "granitemoe", translate_granite_moe},
    {"granitemoehybrid", "", translate_granite4, granite4_gguf_name},
    {"granitemoeshared", "granitemoe", translate_granite_moe},
    {"idefics3", "llama", translate_llama},
    {"kimi_k2", "deepseek2", translate_deepseek_v3},
    {"lfm2", "lfm2", translate_lfm2},
    {"lfm2_moe", "lfm2moe", translate_lfm2_moe},
    {"llama", "llama", translate_llama},
    {"minimax_m2", "minimax-m2", translate_minimax_m2},
    {"ministral", "llama", translate_mistral},
    {"ministral3", "mistral3", translate_ministral3},
    {"mistral", "llama", translate_mistral},
    {"mistral3", "mistral3", translate_mistral3},
    {"mixtral", "llama", translate_mixtral},
    {"nemotron_h", "", translate_nemotron_h, nemotron_h_gguf_name},
    {"nomic_bert", "nomic-bert", translate_nomic_bert},
    {"olmo2", "olmo2", translate_olmo2},
    {"olmo3", "olmo2", translate_olmo3},
    {"phi3", "phi3", translate_phi3},
    {"qwen2", "qwen2", translate_qwen2},
    {"qwen3", "qwen3", translate_qwen3},
    {"qwen3_5", "qwen35", translate_qwen35},
    {"qwen3_5_moe", "qwen35moe", translate_qwen35_moe},
    {"qwen3_5_moe_text", "qwen35moe", translate_qwen35_moe},
    {"qwen3_5_text", "qwen35", translate_qwen35},
    {"qwen3_moe", "qwen3moe", translate_qwen3_moe},
    {"qwen3_next", "qwen3next", translate_qwen3_next},
    {"qwen3_vl", "qwen3vl", translate_qwen3_vl},
    {"qwen3_vl_moe", "qwen3vlmoe", translate_qwen3_vl_moe},
    {"qwen4_exp", "qwen4exp", translate_qwen4_exp},
    {"qwen4_exp_text", "qwen4exp", translate_qwen4_exp},
    {"roberta", "bert", translate_roberta},
    {"smollm3", "smollm3", translate_smollm3},
    {"smolvlm", "llama", translate_llama},
    {"xlm-roberta", "bert", translate_roberta},
};

constexpr ModelType embedding_gemma = {"gemma3_text", "gemma-embedding", translate_gemma3};
constexpr ModelType eagle3 = {"", "eagle3", translate_eagle3};

// In the download cache a model lies in models--OWNER--NAME/snapshots/COMMIT.
std::string model_name(const fs::path &folder) {
    const fs::path path = fs::canonical(folder);
    const std::string repository = path.parent_path().parent_path().filename().string();
    return path.parent_path().filename() == "snapshots" && repository.starts_with("models--")
               ? repository.substr(repository.rfind("--") + 2)
               : path.filename().string();
}

const ModelType &type_of(const JsonNode &config) {
    if (is_eagle3(config)) {
        return eagle3;
    }
    const JsonNode name = config["model_type"];
    if (name.text() == embedding_gemma.name &&
        config["use_bidirectional_attention"].flag_or(false)) {
        return embedding_gemma;
    }
    std::vector<std::string_view> known;
    for (const ModelType &type : model_types) {
        if (type.name == name.text()) {
            return type;
        }
        known.push_back(type.name);
    }
    throw name.unsupported(fmt::format("the architectures known are {}", fmt::join(known, ", ")));
}

// The config.json of a multimodal model keeps the settings of its language model apart.
JsonNode language_config(const JsonNode &config) {
    return config["text_config"] ? config["text_config"] : config;
}

std::string_view gguf_name_of(const JsonNode &config) {
    const ModelType &type = type_of(config);
    return type.gguf_name_of ? type.gguf_name_of(language_config(config)) : type.gguf_name;
}

bool holds_only_head(const JsonNode &config) {
    return is_eagle3(config) || config["model_type"].text_or("").ends_with("_assistant");
}

// Sets the hyperparameters, and refuses the settings that cannot be honoured.
Architecture translate_config(const JsonNode &config, Metadata &metadata) {
    const std::string_view name = gguf_name_of(config);
    metadata.set("general.architecture", name);
    return type_of(config).translate(language_config(config), {metadata, name});
}

// Describes the head as a GGUF file of its own would. The model runs without one that is damaged.
void read_draft_head(const ReadWeights &read_weights, const Architecture &architecture,
                     const Metadata &metadata, Model &model) {
    try {
        Model head = read_weights([&](std::string_view name) {
            return use_of(name, architecture) == TensorUse::draft_head;
        });
        head.metadata = metadata;
        const auto name = metadata.get<std::string>("general.architecture");
        const Keys keys{head.metadata, name};
        const auto layers = keys.get<uint32_t>("block_count");
        if (const uint32_t blocks = translate_draft_head(head, architecture, layers)) {
            keys.set("block_count", layers + blocks);
            keys.set("nextn_predict_layers", blocks);
            model.draft_head = std::make_shared<Model>(std::move(head));
        }
    } catch (const FileError &error) {
        model.notices.push_back(fmt::format("it runs without its draft head ({})", error.what()));
    }
}

Model read_language_weights(const ReadWeights &read_weights, const Architecture &architecture,
                            const Metadata &metadata) {
    bool has_other_tower = false;
    bool has_draft_head = false;
    Model model = read_weights([&](std::string_view name) {
        const TensorUse use = use_of(name, architecture);
        has_other_tower |= use == TensorUse::other_tower;
        has_draft_head |= use == TensorUse::draft_head;
        return use == TensorUse::language;
    });
    if (has_other_tower) {
        model.notices.emplace_back("it runs as text, without its towers for images or sound");
    }
    translate_tensors(model, architecture);
    if (has_draft_head) {
        read_draft_head(read_weights, architecture, metadata, model);
    }
    return model;
}

// Tied matrices are stored once, under the name of either. GGUF has only the embeddings then.
void tie_embeddings(Model &model, bool are_tied) {
    const auto output = std::ranges::find(model.tensors, "output.weight", &Tensor::name);
    if (output == model.tensors.end() && !are_tied) {
        throw FileError(model.path, "lm_head.weight is missing, and config.json does not set "
                                    "tie_word_embeddings; download the whole language model");
    }
    if (output != model.tensors.end() && are_tied && !model.find_tensor("token_embd.weight")) {
        output->name = "token_embd.weight";
    }
}

uint32_t count_tokens(const Model &model, const JsonNode &declared) {
    constexpr uint64_t max_tokens = 1 << 24;
    const Tensor *embeddings = model.find_tensor("token_embd.weight");
    if (!embeddings || embeddings->shape.size() != 2 || embeddings->shape[1] > max_tokens) {
        throw FileError(model.path, "the token embeddings are missing or damaged; download the "
                                    "model again");
    }
    const auto count = static_cast<uint32_t>(embeddings->shape[1]);
    if (declared.size_or(count) != count) {
        throw declared.must_be(fmt::format("{}, the rows of the token embeddings", count));
    }
    return count;
}

} // namespace

void check_folder_config(const fs::path &config_json) {
    Metadata unused;
    const JsonNode config = JsonNode::read(config_json);
    quantization_of(config);
    translate_config(config, unused);
}

bool needs_tokenizer(const fs::path &config_json) {
    return !holds_only_head(JsonNode::read(config_json));
}

std::span<const std::string_view> folder_side_files() {
    static constexpr std::string_view names[] = {
        "config.json",           "generation_config.json",   tokenizer_file,
        "tokenizer_config.json", "special_tokens_map.json",  "chat_template.jinja",
        "chat_template.json",    "preprocessor_config.json", "processor_config.json",
    };
    return names;
}

bool is_module_file(std::string_view path) {
    const size_t slash = path.find('/');
    if (slash == std::string_view::npos) {
        return path == "modules.json" || path == "sentence_bert_config.json" ||
               path == "config_sentence_transformers.json";
    }
    const std::string_view module = path.substr(0, slash);
    const std::string_view file = path.substr(slash + 1);
    return (module.ends_with("_Pooling") || module.ends_with("_Dense") ||
            module.ends_with("_LogitScore")) &&
           (file == "config.json" || file == single_weights_file);
}

Model read_folder(const fs::path &folder, const LoadOptions &options) {
    return read_folder(folder, [&](const IsWanted &is_wanted) {
        const JsonNode config = JsonNode::read(folder / "config.json");
        if (holds_only_head(config) && !options.only_describes) {
            throw FileError(folder, "it only drafts for another model; name that with -m, and this "
                                    "folder with -md");
        }
        return read_safetensors(folder, options, is_wanted, quantization_of(config));
    });
}

Model read_folder(const fs::path &folder, const ReadWeights &read_weights) {
    if (!fs::exists(folder / "config.json")) {
        throw FileError(folder, "the folder has no config.json; name a Hugging Face model's "
                                "folder, or a GGUF file itself");
    }
    const JsonNode config = JsonNode::read(folder / "config.json");
    const JsonNode text = language_config(config);
    Metadata metadata;
    Architecture architecture = translate_config(config, metadata);
    metadata.set("general.type", "model");
    metadata.set("general.name", model_name(folder));
    if (holds_only_head(config)) {
        Model head = read_head_weights(read_weights, architecture);
        head.metadata = std::move(metadata);
        return head;
    }
    const bool embeds = holds_embedder(folder, config, metadata);
    if (classifies_texts(config)) {
        architecture.tensors.push_back({"score", "cls.output"});
    }

    Model model = read_language_weights(read_weights, architecture, metadata);

    constexpr std::string_view ties = "tie_word_embeddings";
    tie_embeddings(
        model, embeds || config[ties].flag_or(text[ties].flag_or(architecture.ties_embeddings)));
    const uint32_t token_count = count_tokens(model, text["vocab_size"]);
    Keys{metadata, gguf_name_of(config)}.set("vocab_size", token_count);
    translate_tokenizer(folder, config, token_count, metadata);
    translate_generation_config(folder, config, metadata);
    model.metadata = std::move(metadata);
    if (embeds) {
        translate_sentence_modules(config, model);
    }
    return model;
}

} // namespace backplane::huggingface
