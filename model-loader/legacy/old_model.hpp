// Reads a LLaMA from before GGUF, in one file or several, described as if it had been converted.
#pragma once

#include <memory>
#include <string_view>

#include "file.hpp"
#include "model.hpp"

namespace backplane::legacy {

// Returns whether a file that starts with these bytes, up to four, is ggml, ggmf or ggjt.
bool has_magic(std::string_view start);

// `file` may be any of the parts NAME, NAME.1, NAME.2 and so on.
Model read_model(const std::shared_ptr<const InputFile> &file, const LoadOptions &options);

} // namespace backplane::legacy
