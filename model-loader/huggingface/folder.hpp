// A Hugging Face folder as it is downloaded, described as if it had been converted to GGUF.
#pragma once

#include "model.hpp"

namespace backplane::huggingface {

Model read_folder(const std::filesystem::path &folder, const LoadOptions &options);

// Gives the wanted tensors, under transformers' names.
using IsWanted = std::function<bool(std::string_view name)>;
using ReadWeights = std::function<Model(const IsWanted &is_wanted)>;

// For weights that come from elsewhere than the folder's safetensors files.
Model read_folder(const std::filesystem::path &folder, const ReadWeights &read_weights);

} // namespace backplane::huggingface
