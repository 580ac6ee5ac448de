// Holds the keys with which a model says how it turns a text into a vector, or a query and a
// document into a score.
#pragma once

#include <string>
#include <string_view>

#include "model.hpp"

namespace backplane {

// Says which tokens' states stand for a text. These are the values of GGUF's key pooling_type.
enum class Pooling : uint32_t {
    none = 0,
    mean = 1,
    cls = 2, // the first token's
    last = 3,
    rank = 4, // a reranker's head scores the first token's or, in a causal model, the last one's
};

// These follow the name of the architecture. The second is Ollama's, and true if it is absent.
constexpr std::string_view pooling_key = "pooling_type";
constexpr std::string_view normalizes_key = "normalize_embeddings";

// GGUF has no keys for the rest of what sentence-transformers saves, so these are our own.
constexpr std::string_view text_length_key = "backplane.embedding.max_length";
constexpr std::string_view prompts_key = "backplane.embedding.prompts"; // name, text, name, ...
constexpr std::string_view default_prompt_key = "backplane.embedding.default_prompt"; // its name
constexpr std::string_view pools_prompt_key = "backplane.embedding.pools_prompt";
constexpr std::string_view dense_activations_key = "backplane.embedding.dense_activations";

// A language model scores a document by the logit of this token, less that of a second one.
constexpr std::string_view score_tokens_key = "backplane.embedding.score_token_ids";

// So many separators stand between the two texts of a pair, and the second text has this type.
constexpr std::string_view pair_separators_key = "tokenizer.backplane.pair_separators";
constexpr std::string_view pair_type_key = "tokenizer.backplane.pair_type";

// The dense layers after the pooling are named so, from number 0 on.
inline std::string dense_layer_name(size_t index) {
    return "dense_" + std::to_string(index + 2);
}

// Returns the full name of a key that follows the name of the model's architecture.
inline std::string architecture_key(const Metadata &metadata, std::string_view key) {
    return metadata.find<std::string>("general.architecture").value_or("").append(".").append(key);
}

// Returns whether the model's own files say that it embeds or ranks text, and does not continue it.
inline bool is_embedder(const Model &model) {
    const Metadata &keys = model.metadata;
    return !keys.find<bool>(architecture_key(keys, "attention.causal")).value_or(true) ||
           keys.find<uint32_t>(architecture_key(keys, pooling_key)).value_or(0) != 0 ||
           model.find_tensor(dense_layer_name(0) + ".weight") != nullptr;
}

} // namespace backplane
