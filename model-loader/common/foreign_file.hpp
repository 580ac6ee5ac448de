// Recognizes what people commonly hold in the place of a model file, or of one of its parts.
#pragma once

#include <memory>

#include "file.hpp"
#include "file_error.hpp"
#include "model.hpp"

namespace backplane {

// The format has no magic, so this is a guess.
bool looks_like_safetensors(const InputFile &file);

// Throws, with the cause and the fix, if the file is empty, a web page, a Git LFS pointer, an
// archive or the like.
void refuse_foreign_file(const InputFile &file);

// Refuses a file in none of our formats, for which weaker signs than those can be trusted.
[[noreturn]] void refuse_unknown_file(const InputFile &file);

// These throw for what only accompanies a model, such as a LoRA adapter.
void refuse_foreign_folder(const std::filesystem::path &folder);
void refuse_foreign_gguf(const Model &model);

// Opens model.files[index], and names it if it is missing.
std::shared_ptr<const InputFile> open_part(const Model &model, size_t index,
                                           const LoadOptions &options);

FileError foreign_part(const Model &model, const std::filesystem::path &part,
                       std::string_view cause);

} // namespace backplane
