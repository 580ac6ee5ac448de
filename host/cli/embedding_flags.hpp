// The options that say whether a model embeds and how, and a model that is loaded by them.
#pragma once

#include <optional>

#include "embedding_model.hpp"
#include "engine_flags.hpp"

namespace backplane {

struct EmbeddingChoice {
    bool is_asked_for() const { return embeds || pooling; }

    // An embedder or a reranker needs no flag to be used as one.
    bool applies_to(const Model &model) const { return is_asked_for() || is_embedder(model); }

    bool embeds = false;

    // These take the place of what the model's files say.
    std::optional<Pooling> pooling;
    std::optional<bool> normalizes;
};

// `choice` must last until the line is parsed.
void add_embedding_flags(CommandLine &line, EmbeddingChoice &choice);

class RunningEmbedder {
public:
    // Says on standard error where the model went. The caller keeps the devices' registry.
    RunningEmbedder(const OpenedModel &opened, const EngineFlags &flags,
                    const EmbeddingChoice &choice, const EngineOptions &options,
                    std::vector<Device> devices);

    EmbeddingModel &model() { return *model_; }

    // Unloads the model, and reports the profile if one was asked for.
    void finish();

private:
    std::optional<Profiler> profiler_;
    std::vector<Device> devices_;
    uint32_t threads_;
    std::optional<EmbeddingModel> model_;
};

} // namespace backplane
