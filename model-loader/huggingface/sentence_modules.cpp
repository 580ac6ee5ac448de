#include "sentence_modules.hpp"

#include <algorithm>
#include <cctype>

#include "embedder_keys.hpp"
#include "safetensors.hpp"
#include "text_steps.hpp"

namespace backplane::huggingface {
namespace {

namespace fs = std::filesystem;

constexpr const char *modules_file = "modules.json";

// A module's type is the full name of its class, whose package has changed between releases.
std::string_view last_name(std::string_view dotted) {
    return dotted.substr(dotted.rfind('.') + 1);
}

// Qwen's rerankers were first published with the files of a plain language model.
bool is_named_reranker(const Metadata &metadata) {
    std::string name = metadata.get<std::string>("general.name");
    std::ranges::transform(name, name.begin(),
                           [](unsigned char letter) { return std::tolower(letter); });
    return name.find("qwen3-reranker") != std::string::npos;
}

Pooling pooling_in(const JsonNode &settings) {
    constexpr std::string_view advice =
        "the poolings known are mean, cls and lasttoken, each alone";
    if (JsonNode mode = settings["pooling_mode"]) {
        mode = mode.is_array() && mode.members().size() == 1 ? mode.members()[0] : mode;
        const std::string name = mode.is_string() ? mode.text() : "";
        if (name != "mean" && name != "cls" && name != "lasttoken") {
            throw mode.unsupported(advice);
        }
        return name == "mean" ? Pooling::mean : name == "cls" ? Pooling::cls : Pooling::last;
    }
    // Older files have a switch for each.
    std::optional<Pooling> found;
    for (const JsonNode &is_on : settings.members()) {
        const std::string &key = is_on.key();
        if (!key.starts_with("pooling_mode_") || !is_on.flag_or(false)) {
            continue;
        }
        const Pooling pooling = key == "pooling_mode_mean_tokens" ? Pooling::mean
                                : key == "pooling_mode_cls_token" ? Pooling::cls
                                : key == "pooling_mode_lasttoken" ? Pooling::last
                                                                  : Pooling::none;
        if (found || pooling == Pooling::none) {
            throw is_on.unsupported(advice);
        }
        found = pooling;
    }
    return found.value_or(Pooling::mean);
}

// Takes the modules that follow the transformer, in their order.
class ModuleReader {
public:
    explicit ModuleReader(Model &model) : model_(model) {}

    void read(const JsonNode &module) {
        const JsonNode type = module["type"];
        const std::string_view name = last_name(type.text());
        if (name == "Transformer" && !module["path"].text_or("").empty()) {
            throw module["path"].unsupported("the transformer must lie in the folder itself");
        }
        if (name == "Transformer" || name == "Dropout") {
            return;
        }
        if (name == "Pooling" && !pooling) {
            const JsonNode settings = settings_of(module);
            pooling = pooling_in(settings);
            if (!settings["include_prompt"].flag_or(true)) {
                model_.metadata.set(pools_prompt_key, false);
            }
        } else if (name == "Dense" && pooling && !normalizes) {
            read_dense(module);
        } else if (name == "Normalize" && pooling) {
            normalizes = true;
        } else if (name == "LogitScore" && !pooling) {
            read_score_tokens(settings_of(module));
            pooling = Pooling::rank;
        } else {
            throw type.unsupported("the modules known are Transformer, and then LogitScore, or "
                                   "Pooling, Dense and Normalize in that order");
        }
    }

    std::optional<Pooling> pooling;
    bool normalizes = false;

private:
    fs::path folder_of(const JsonNode &module) const {
        const fs::path name = module["path"].text();
        if (name.has_parent_path() || name == "..") {
            throw module["path"].must_be("the name of a folder within the model's");
        }
        if (!fs::exists(model_.path / name / "config.json")) {
            throw FileError(model_.path,
                            "{} names {}, whose config.json is missing; download "
                            "the model with its subfolders",
                            modules_file, quoted_excerpt(name.string()));
        }
        return model_.path / name;
    }

    JsonNode settings_of(const JsonNode &module) const {
        return JsonNode::read(folder_of(module) / "config.json");
    }

    void read_dense(const JsonNode &module) {
        const JsonNode settings = settings_of(module);
        settings["use_residual"].require_default(false);
        if (const JsonNode input = settings["module_input_name"];
            input.text_or("sentence_embedding") != "sentence_embedding") {
            throw input.unsupported();
        }
        const JsonNode function = settings["activation_function"];
        const std::string activation(last_name(function.text_or("Tanh")));
        if (activation != "Tanh" && activation != "Identity" && activation != "GELU") {
            throw function.unsupported("the activations known are Identity, Tanh and GELU");
        }
        const std::string layer = dense_layer_name(activations_.size());
        activations_.push_back(activation == "Tanh"   ? "tanh"
                               : activation == "GELU" ? "gelu"
                                                      : "identity");
        model_.metadata.set(dense_activations_key, activations_);

        constexpr std::string_view prefix = "linear";
        const auto is_wanted = [&](std::string_view name) { return name.starts_with(prefix); };
        Model weights = read_safetensors(folder_of(module), {.map = false}, is_wanted);
        for (Tensor &tensor : weights.tensors) {
            tensor.name.replace(0, prefix.size(), layer);
            model_.tensors.push_back(std::move(tensor));
        }
        if (!model_.find_tensor(layer + ".weight")) {
            throw FileError(folder_of(module), "linear.weight is missing; download it again");
        }
    }

    void read_score_tokens(const JsonNode &settings) {
        std::vector<int32_t> ids = {static_cast<int32_t>(settings["true_token_id"].token_id())};
        if (const JsonNode id = settings["false_token_id"]) {
            ids.push_back(static_cast<int32_t>(id.token_id()));
        }
        model_.metadata.set(score_tokens_key, ids);
    }

    Model &model_;
    StringList activations_; // of the dense layers so far
};

void add_prompts(const JsonNode &settings, Metadata &metadata) {
    StringList prompts;
    for (const JsonNode &prompt : settings["prompts"].members()) {
        prompts.push_back(prompt.key());
        prompts.push_back(prompt.text_or(""));
    }
    if (!prompts.empty()) {
        metadata.set(prompts_key, std::move(prompts));
    }
    if (const JsonNode name = settings["default_prompt_name"]) {
        if (!settings["prompts"][name.text()]) {
            throw name.must_be("the name of one of the prompts");
        }
        metadata.set(default_prompt_key, name.text());
    }
}

void add_text_settings(const fs::path &folder, Metadata &metadata) {
    const JsonNode settings = JsonNode::read_if_present(folder / "sentence_bert_config.json");

    // Where a tokenizer has no limit, transformers saves a huge number.
    const JsonNode limit =
        JsonNode::read_if_present(folder / "tokenizer_config.json")["model_max_length"];
    if (const JsonNode length = settings["max_seq_length"]) {
        metadata.set(text_length_key, length.size());
    } else if (limit.is_index_below(1 << 24)) {
        metadata.set(text_length_key, limit.size());
    }
    if (!settings["do_lower_case"].flag_or(false)) {
        return;
    }
    if (std::optional<std::vector<TextStep>> steps = find_text_steps(metadata)) {
        steps->insert(steps->begin(), {TextStep::Kind::lowercase});
        store_text_steps(*steps, metadata);
    } else {
        metadata.set(lowercase_key, true);
    }
}

} // namespace

bool classifies_texts(const JsonNode &config) {
    return std::ranges::any_of(config["architectures"].members(), [](const JsonNode &name) {
        return name.text().ends_with("ForSequenceClassification");
    });
}

bool holds_embedder(const fs::path &folder, const JsonNode &config, const Metadata &metadata) {
    return !metadata.find<bool>(architecture_key(metadata, "attention.causal")).value_or(true) ||
           fs::exists(folder / modules_file) || classifies_texts(config) ||
           is_named_reranker(metadata);
}

void translate_sentence_modules(const JsonNode &config, Model &model) {
    ModuleReader modules(model);
    if (const fs::path list = model.path / modules_file; fs::exists(list)) {
        for (const JsonNode &module : JsonNode::read_list(list)) {
            modules.read(module);
        }
    }
    Metadata &metadata = model.metadata;
    const bool ranks = classifies_texts(config) || is_named_reranker(metadata);
    const Pooling pooling = modules.pooling.value_or(ranks ? Pooling::rank : Pooling::mean);
    metadata.set(architecture_key(metadata, pooling_key), static_cast<uint32_t>(pooling));
    metadata.set(architecture_key(metadata, normalizes_key), modules.normalizes);
    add_prompts(JsonNode::read_if_present(model.path / "config_sentence_transformers.json"),
                metadata);
    add_text_settings(model.path, metadata);
}

} // namespace backplane::huggingface
