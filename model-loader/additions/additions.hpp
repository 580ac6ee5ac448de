// Reads what may join a language model: adapters, a tower for images, and a head that drafts.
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

// Returns which of these GGUF files holds the draft head of the model in the file `model`, or "".
// All are paths in one repository or folder, with slashes.
std::string draft_head_for(const std::string &model, std::span<const std::string> files);

// Returns the file with the head that lies beside a GGUF model, or an empty path.
std::filesystem::path find_draft_head(const std::filesystem::path &model);

// Recognizes the first word of q4_k_m, iq3_s, bf16 and their like.
bool is_type_word(std::string_view word);

} // namespace backplane
