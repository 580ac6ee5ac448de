// Finds a model's tower, and reads one from a projector file or from inside Ollama's file.
#include <algorithm>
#include <cmath>

#include "additions.hpp"
#include "file_error.hpp"
#include "foreign_file.hpp"
#include "gguf.hpp"
#include "readers.hpp"

namespace backplane {
namespace additions {
namespace {

// Ollama's keys are those of a projector file, under the language model's architecture.
std::optional<Model> tower_within(const Model &file) {
    constexpr std::pair<std::string_view, std::string_view> projectors[] = {
        {"gemma3", "gemma3"},          {"gemma4", "gemma4v"},
        {"qwen35", "qwen3vl_merger"},  {"qwen35moe", "qwen3vl_merger"},
        {"qwen3vl", "qwen3vl_merger"}, {"qwen3vlmoe", "qwen3vl_merger"},
    };
    const std::string architecture = architecture_of(file);
    const auto projector = std::ranges::find_if(
        projectors, [&](const auto &entry) { return entry.first == architecture; });
    Model tower{.path = file.path};
    std::ranges::copy_if(file.tensors, std::back_inserter(tower.tensors), [](const Tensor &tensor) {
        return tensor.name.starts_with("v.") || tensor.name.starts_with("mm.") ||
               tensor.name.starts_with("model.vision_tower.");
    });
    const std::string prefix = architecture + ".vision.";
    if (projector == std::end(projectors) || tower.tensors.empty() ||
        !file.metadata.contains(prefix + "block_count")) {
        return std::nullopt;
    }

    Metadata &keys = tower.metadata;
    keys.set("clip.projector_type", projector->second);
    for (const auto &[key, value] : file.metadata.entries()) {
        if (key.starts_with(prefix)) {
            const std::string name = key.substr(prefix.size());
            keys.set("clip.vision." + (name == "shortest_edge"  ? "image_min_pixels"
                                       : name == "longest_edge" ? "image_max_pixels"
                                                                : name),
                     value);
        }
    }
    if (const auto tokens = file.metadata.find<uint32_t>(architecture + ".mm.tokens_per_image")) {
        keys.set("clip.vision.tokens_per_image", *tokens);
    }
    return tower;
}

Model read_projector(const std::filesystem::path &path, const LoadOptions &options) {
    const auto input = std::make_shared<const InputFile>(path, options.map);
    refuse_foreign_file(*input);
    if (input->read_magic() == gguf_magic) {
        Model file = read_gguf(input, options);
        if (const auto type = file.metadata.find<std::string>("clip.vision.projector_type")) {
            file.metadata.set("clip.projector_type", *type);
        }
        if (file.metadata.contains("clip.projector_type") &&
            file.metadata.contains("clip.vision.patch_size")) {
            return file;
        }
        if (std::optional<Model> tower = tower_within(file)) {
            return *std::move(tower);
        }
    }
    throw FileError(path, "this is no projector for images; name the file mmproj-*.gguf that is "
                          "published beside the model");
}

// Adds the keys with which a tower is built like any model, and those that its files leave out.
void complete_keys(Model &tower, const Model &model) {
    Metadata &keys = tower.metadata;
    const std::string language = architecture_of(model) + ".";
    const auto own = [&](const char *key) {
        return keys.find<uint32_t>(std::string("clip.vision.") + key).value_or(0);
    };
    const auto set = [&](const char *key, auto value) {
        keys.set(std::string("clip.vision.") + key, value);
    };
    const float epsilon =
        keys.find<float>("clip.vision.attention.layer_norm_epsilon").value_or(1e-6f);
    keys.set("general.architecture", "clip.vision");
    set("attention.layer_norm_epsilon", epsilon);
    set("attention.layer_norm_rms_epsilon", epsilon);
    set("block_count", std::max(own("block_count"), 1U));
    set("context_length", 1U << 20);
    set("projection_dim", model.metadata.get<uint32_t>(language + "embedding_length"));
    if (const auto side = static_cast<uint32_t>(std::sqrt(own("tokens_per_image"))); side != 0) {
        set("projector.scale_factor", own("image_size") / std::max(own("patch_size"), 1U) / side);
    }

    // Of Gemma 4's models, those that embed tokens for every layer read images causally.
    if (!keys.contains("clip.vision.looks_ahead")) {
        set("looks_ahead", model.find_tensor("per_layer_token_embd.weight") == nullptr);
    }
}

} // namespace
} // namespace additions

std::optional<Model> read_tower(const Model &model, const std::filesystem::path &projector,
                                const LoadOptions &options) {
    std::optional<Model> tower = !projector.empty() ? additions::read_projector(projector, options)
                                 : model.format == "safetensors"
                                     ? additions::read_tower_folder(model.path, options)
                                     : additions::tower_within(model);
    if (!tower) {
        return tower;
    }
    try {
        additions::complete_keys(*tower, model);
        additions::translate_tower_tensors(*tower);
    } catch (const std::invalid_argument &error) {
        throw FileError(tower->path, "its tower for images is damaged: {}; download it again",
                        printable(error.what()));
    }
    return tower;
}

} // namespace backplane
