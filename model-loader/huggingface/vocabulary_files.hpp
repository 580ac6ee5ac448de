// Reads the vocabulary in a tokenizer.json, a tokenizer.model or a tiktoken.model.
#pragma once

#include "metadata.hpp"
#include "special_tokens.hpp"
#include "tokenizer_pipeline.hpp"

namespace backplane::huggingface {

// Adds the kind of tokenizer, `token_count` tokens with their types, and the merges. The steps are
// returned, since other files of the folder have a say in them. `more_tokens` is the
// added_tokens_decoder of tokenizer_config.json, and `special` gains the roles that this file
// names.
Pipeline read_tokenizer_json(const std::filesystem::path &path, uint32_t token_count,
                             const JsonNode &more_tokens, SpecialTokens &special,
                             Metadata &metadata);

// Does the same for a folder's tokenizer.model. `settings` is its tokenizer_config.json.
Pipeline read_tokenizer_model(const std::filesystem::path &folder, uint32_t token_count,
                              const JsonNode &settings, const SpecialTokens &special,
                              Metadata &metadata);

// Does the same for the tiktoken.model of Kimi K2 and its relatives.
Pipeline read_tiktoken_model(const std::filesystem::path &path, uint32_t token_count,
                             const JsonNode &settings, const SpecialTokens &special,
                             Metadata &metadata);

} // namespace backplane::huggingface
