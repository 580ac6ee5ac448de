// Recognizes what people commonly hold in the place of a model file.
#pragma once

#include "file.hpp"
#include "model.hpp"

namespace backplane {

// The format has no magic, so this is a guess.
bool looks_like_safetensors(const InputFile &file);

// Throws, with the cause and the fix, if the file is empty, a web page, a Git LFS pointer, an
// archive or the like.
void refuse_foreign_file(const InputFile &file);

// For a file in none of our formats, where weaker signs than those can be trusted.
[[noreturn]] void refuse_unknown_file(const InputFile &file);

// These throw for what only accompanies a model, such as a LoRA adapter.
void refuse_foreign_folder(const std::filesystem::path &folder);
void refuse_foreign_gguf(const Model &model);

} // namespace backplane
