// The graph of a model that turns a text into a vector, or a query and a document into a score.
#pragma once

#include <optional>

#include "embedder_keys.hpp"
#include "model_graph.hpp"

namespace backplane {

// This output has a row for each text, and a step selects one token of each: the one whose state is
// taken or, for a mean, the first that counts. A reranker's row holds logits.
constexpr const char *embedding_port = "embedding";

// A reranker may have this input. It is 1 for the tokens of the document, and 0 before them.
constexpr const char *segment_port = "segment";

struct EmbedderGraph {
    ModelGraph model;
    Pooling pooling = Pooling::mean;
    bool is_causal = false;
    uint32_t length = 0; // the tokens of the longest text

    // Where a reranker has two logits, this one stands for "relevant". It is the first of a
    // language model's "yes" and "no", and the second of a classifier's.
    size_t relevant_class = 1;
};

// `context` is the length that was asked for, or 0 for the model's own. A language model can embed
// too, by default with the state of the last token.
EmbedderGraph build_embedder_graph(const Model &model, std::optional<Pooling> pooling,
                                   uint32_t context);

} // namespace backplane
