// A Hugging Face folder as it is downloaded, described as if it had been converted to GGUF.
#pragma once

#include "model.hpp"

namespace backplane::huggingface {

Model read_folder(const std::filesystem::path &folder, const LoadOptions &options);

} // namespace backplane::huggingface
