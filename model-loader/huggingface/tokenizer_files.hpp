// A folder's vocabulary, special tokens and chat template, as GGUF's tokenizer.* keys.
#pragma once

#include "json_file.hpp"
#include "metadata.hpp"

namespace backplane::huggingface {

// The vocabulary is padded to the vocab_size of `config`, which has been checked.
void translate_tokenizer(const std::filesystem::path &folder, const JsonNode &config,
                         Metadata &metadata);

} // namespace backplane::huggingface
