// Translates what sentence-transformers saves beside a model: its pooling, dense layers,
// normalization, prompts and length.
#pragma once

#include "architecture.hpp"

namespace backplane::huggingface {

// Returns whether config.json names a class with a head that scores whole texts.
bool classifies_texts(const JsonNode &config);

// Returns whether the folder holds an embedder or a reranker. `metadata` has the keys of its
// architecture and its name.
bool holds_embedder(const std::filesystem::path &folder, const JsonNode &config,
                    const Metadata &metadata);

// Adds the keys and the tensors to such a model, which has those of its layers and its tokenizer.
void translate_sentence_modules(const JsonNode &config, Model &model);

} // namespace backplane::huggingface
