// Puts the settings of a folder's tower and of its image processor into the keys of a projector.
#include <algorithm>

#include "architecture.hpp"
#include "readers.hpp"
#include "safetensors.hpp"

namespace backplane::additions {
namespace {

struct TowerSettings {
    JsonNode config;
    JsonNode vision;
    JsonNode processor;
    huggingface::Keys keys;

    void copy(const char *key, const JsonNode &size, uint32_t fallback) const {
        keys.set(key, size.size_or(fallback));
    }
    void copy_real(const char *key, const JsonNode &number, double fallback) const {
        keys.set(key, static_cast<float>(number.positive_number_or(fallback)));
    }
    void require_gelu(const char *key) const {
        if (vision[key].text_or("gelu_pytorch_tanh") != "gelu_pytorch_tanh") {
            throw vision[key].unsupported();
        }
    }
};

// The fallbacks here and below are the defaults of transformers' classes.
void translate_siglip(const TowerSettings &own, uint32_t width, uint32_t heads, uint32_t patch) {
    own.require_gelu("hidden_act");
    own.copy("embedding_length", own.vision["hidden_size"], width);
    own.copy("block_count", own.vision["num_hidden_layers"], 12);
    own.copy("attention.head_count", own.vision["num_attention_heads"], heads);
    own.copy("image_size", own.vision["image_size"], 224);
    own.copy("patch_size", own.vision["patch_size"], patch);
    own.copy_real("attention.layer_norm_epsilon", own.vision["layer_norm_eps"], 1e-6);
}

const char *translate_gemma3_tower(const TowerSettings &own) {
    translate_siglip(own, 768, 12, 16);
    own.copy("tokens_per_image", own.config["mm_tokens_per_image"], 256);
    return "gemma3";
}

const char *translate_smolvlm_tower(const TowerSettings &own) {
    translate_siglip(own, 1152, 16, 32);
    own.copy("projector.scale_factor", own.config["scale_factor"], 2);
    own.copy("preproc_image_size", own.processor["size"]["longest_edge"], 4 * 364);
    own.keys.set("splits", own.processor["do_image_splitting"].flag_or(true));
    return "idefics3";
}

const char *translate_qwen_tower(const TowerSettings &own) {
    own.require_gelu("hidden_act");
    own.copy("embedding_length", own.vision["hidden_size"], 1152);
    own.copy("block_count", own.vision["depth"], 27);
    own.copy("attention.head_count", own.vision["num_heads"], 16);
    own.copy("patch_size", own.vision["patch_size"], 16);
    own.copy("spatial_merge_size", own.vision["spatial_merge_size"], 2);
    own.copy_real("rope.freq_base", own.vision["rope_parameters"]["rope_theta"], 1e4);
    const JsonNode size = own.processor["size"];
    own.copy("image_min_pixels", own.processor["min_pixels"],
             size["shortest_edge"].size_or(1 << 16));
    own.copy("image_max_pixels", own.processor["max_pixels"],
             size["longest_edge"].size_or(1 << 24));
    if (const JsonNode tapped = own.vision["deepstack_visual_indexes"]) {
        std::vector<int32_t> layers;
        for (const JsonNode &layer : tapped.members()) {
            layers.push_back(static_cast<int32_t>(layer.token_id()));
        }
        own.keys.set("deepstack_visual_indexes", layers);
    }
    return "qwen3vl_merger";
}

const char *translate_gemma4_tower(const TowerSettings &own) {
    const bool is_unified = own.config["model_type"].text() == "gemma4_unified";
    const JsonNode both_ways = own.config["text_config"]["use_bidirectional_attention"];
    own.require_gelu("hidden_activation");
    own.copy("embedding_length", own.vision[is_unified ? "mm_embed_dim" : "hidden_size"],
             is_unified ? 3840 : 768);
    own.copy("block_count", own.vision["num_hidden_layers"], is_unified ? 1 : 16);
    own.copy("attention.head_count", own.vision["num_attention_heads"], 12);
    own.copy("patch_size", own.vision["patch_size"], 16);
    own.copy("projector.scale_factor", own.vision["pooling_kernel_size"], 3);
    own.copy("max_soft_tokens", own.processor["max_soft_tokens"], 280);
    own.copy_real("attention.layer_norm_epsilon", own.vision["rms_norm_eps"], 1e-6);
    own.copy_real("rope.freq_base", own.vision["rope_parameters"]["rope_theta"], 100);
    own.keys.set("looks_ahead",
                 both_ways ? both_ways.is_string() : is_unified && !both_ways.is_null());
    own.keys.set("channels_last", true);
    return is_unified ? "gemma4uv" : "gemma4v";
}

void translate_levels(const TowerSettings &own) {
    const bool normalizes = own.processor["do_normalize"].flag_or(true);
    for (const auto &[key, neutral] :
         {std::pair("image_mean", 0.0f), std::pair("image_std", 1.0f)}) {
        std::vector<float> levels;
        for (const JsonNode &level : own.processor[key].members()) {
            levels.push_back(static_cast<float>(level.number(0, 255)));
        }
        if (!levels.empty() || !normalizes) {
            own.keys.set(key, normalizes ? levels : std::vector(3, neutral));
        }
    }
    if (const JsonNode filter = own.processor["resample"]) {
        own.keys.set("resample", static_cast<uint32_t>(filter.integer(1, 3)));
    }
}

} // namespace

std::optional<Model> read_tower_folder(const std::filesystem::path &folder,
                                       const LoadOptions &options) {
    constexpr std::pair<std::string_view, const char *(*)(const TowerSettings &)> types[] = {
        {"gemma3", translate_gemma3_tower},    {"gemma4", translate_gemma4_tower},
        {"idefics3", translate_smolvlm_tower}, {"smolvlm", translate_smolvlm_tower},
        {"qwen3_vl", translate_qwen_tower},    {"qwen3_5", translate_qwen_tower},
        {"qwen4_exp", translate_qwen_tower},
    };
    const JsonNode config = JsonNode::read(folder / "config.json");
    const auto type = std::ranges::find_if(types, [&](const auto &entry) {
        return config["model_type"].text().starts_with(entry.first);
    });
    if (type == std::end(types) || !config["vision_config"]) {
        return std::nullopt;
    }
    const auto is_of_tower = [](std::string_view name) {
        return huggingface::use_of(name, {}) == huggingface::TensorUse::other_tower &&
               name.find("audio") == std::string_view::npos;
    };
    Model tower = read_safetensors(folder, options, is_of_tower, quantization_of(config));
    if (tower.tensors.empty()) {
        return std::nullopt;
    }

    // Newer versions of transformers keep the image processor's settings in the processor's.
    const JsonNode nested = JsonNode::read_if_present(folder / "processor_config.json");
    const TowerSettings own{config,
                            config["vision_config"],
                            nested["image_processor"]
                                ? nested["image_processor"]
                                : JsonNode::read_if_present(folder / "preprocessor_config.json"),
                            {tower.metadata, "clip.vision"}};
    tower.metadata.set("clip.projector_type", type->second(own));
    translate_levels(own);
    return tower;
}

} // namespace backplane::additions
