// A folder's vocabulary, special tokens and chat template, as GGUF's tokenizer.* keys.
#pragma once

#include "json_file.hpp"
#include "metadata.hpp"

namespace backplane::huggingface {

// The vocabulary is cut or padded to `token_count`, the rows of the token embeddings.
void translate_tokenizer(const std::filesystem::path &folder, const JsonNode &config,
                         uint32_t token_count, Metadata &metadata);

} // namespace backplane::huggingface
