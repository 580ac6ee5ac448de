// --embeddings, --reranking and --pooling: whether a model embeds, and how.
#pragma once

#include <optional>

#include "command_line.hpp"
#include "embedder_keys.hpp"

namespace backplane {

struct EmbeddingFlags {
    explicit EmbeddingFlags(CommandLine &line);
    EmbeddingFlags(const EmbeddingFlags &) = delete;
    EmbeddingFlags &operator=(const EmbeddingFlags &) = delete;

    // An embedder or a reranker needs no flag to be used as one.
    bool applies_to(const Model &model) const { return embeds || pooling || is_embedder(model); }

    bool embeds = false;
    std::optional<Pooling> pooling; // in place of the model's own
};

} // namespace backplane
