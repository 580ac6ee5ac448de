// Reads what may join a language model: adapters, and a tower for images.
#pragma once

#include "model.hpp"

namespace backplane {

// `path` is a GGUF file or a PEFT folder, and the model may be of any format and weight type.
// Throws FileError if the adapter is damaged, is not plain LoRA, or was made for another model.
void attach_adapter(Model &model, const std::filesystem::path &path, float scale = 1);

// Returns the tower in a projector file (mmproj) or, if that path is empty, the one in the model's
// own folder or file. There is no result if the model has none there of a known family.
//
// A tower has the keys of a projector file, and its tensors' names without their "v.". Its patches
// go through one matrix, and its queries, keys and values through three.
std::optional<Model> read_tower(const Model &model, const std::filesystem::path &projector,
                                const LoadOptions &options);

} // namespace backplane
