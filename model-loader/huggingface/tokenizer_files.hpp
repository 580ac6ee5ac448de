// Translates a folder's vocabulary, special tokens, chat template and settings for generation
// into GGUF's keys.
#pragma once

#include "json_file.hpp"
#include "metadata.hpp"

namespace backplane::huggingface {

// The vocabulary is cut or padded to `token_count`, the rows of the token embeddings.
void translate_tokenizer(const std::filesystem::path &folder, const JsonNode &config,
                         uint32_t token_count, Metadata &metadata);

// Sets the tokens that end a text, those that are never sampled, and the recommended sampling.
// `metadata` must have the tokenizer's keys already.
void translate_generation_config(const std::filesystem::path &folder, const JsonNode &config,
                                 Metadata &metadata);

} // namespace backplane::huggingface
