#include "embedder_files.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "base64.hpp"
#include "embedder_keys.hpp"
#include "file_error.hpp"
#include "text_steps.hpp"

namespace backplane {
namespace {

// Ollama's first EmbeddingGemma calls itself gemma3, and has other names for its last tensors.
bool rename_ollamas_head(Model &model) {
    if (!model.find_tensor("dense.0.weight")) {
        return false;
    }
    for (Tensor &tensor : model.tensors) {
        if (tensor.name == "dense.0.weight" || tensor.name == "dense.1.weight") {
            tensor.name = dense_layer_name(tensor.name == "dense.0.weight" ? 0 : 1) + ".weight";
        } else if (tensor.name == "norm.weight") {
            tensor.name = "output_norm.weight";
        }
    }
    return true;
}

// A WordPiece text lies between [CLS] and [SEP], whatever the file calls its BOS and EOS.
void frame_wordpiece_texts(Metadata &metadata) {
    const auto copy = [&](std::string_view from, std::string_view to) {
        if (const auto id =
                metadata.find<uint32_t>(fmt::format("tokenizer.ggml.{}_token_id", from))) {
            metadata.set(fmt::format("tokenizer.ggml.{}_token_id", to), *id);
            metadata.set(fmt::format("tokenizer.ggml.add_{}_token", to), true);
        }
    };
    copy("cls", "bos");
    copy("seperator", "eos"); // GGUF spells it so.
}

// Ollama's Arctic Embed 2 has the map in base64, with a string for each letter.
void decode_character_map(Model &model) {
    const Value *map = model.metadata.find_value(character_map_key);
    if (!map || map->type != ValueType::string) {
        return;
    }
    std::string text;
    for (size_t index = 0; index < map->strings.size(); ++index) {
        text += map->strings[index];
    }
    const std::optional<std::string> bytes = from_base64(text);
    if (!bytes) {
        throw FileError(model.path, "its key {} is damaged; download or convert the model again",
                        character_map_key);
    }
    store_character_map(*bytes, model.metadata);
}

} // namespace

void repair_embedder(Model &model) {
    Metadata &metadata = model.metadata;
    const auto architecture = metadata.find<std::string>("general.architecture");
    if (rename_ollamas_head(model) || architecture == "bert" || architecture == "nomic-bert" ||
        architecture == "gemma-embedding") {
        metadata.set(architecture_key(metadata, "attention.causal"), false);
    }
    if (metadata.find<std::string>("tokenizer.ggml.model") == "bert" &&
        !metadata.contains(pair_separators_key)) {
        frame_wordpiece_texts(metadata);
    }
    decode_character_map(model);
}

} // namespace backplane
