// What the opaque types of the C API hold.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <optional>

#include "backplane/backplane.h"
#include "embedding_model.hpp"
#include "loaded_model.hpp"
#include "registry.hpp"

struct bp_runtime {
    explicit bp_runtime(const bp_runtime_options &options);

    backplane::Settings settings;
    std::shared_ptr<const backplane::Registry> registry;
    std::deque<std::string> texts; // that the lists point to
    std::vector<bp_device_info> devices;
    std::vector<bp_plugin_info> plugins;
};

struct bp_prompt_images {
    const bp_model *model;
    backplane::PromptTiles tiles;
};

struct bp_model {
    bp_model(const bp_runtime &runtime, const char *path, const bp_model_options &options);

    // Throws std::invalid_argument if the model is an embedder or a reranker.
    backplane::LoadedModel &generator();

    std::shared_ptr<const backplane::Registry> registry;
    backplane::OpenedModel opened;

    // It has either the first two or the third.
    std::optional<backplane::Engine> engine;
    std::optional<backplane::LoadedModel> loaded;
    std::optional<backplane::EmbeddingModel> embedder;

    std::string placement;
    bp_model_info info;

    // bp_cancel only counts here, which is safe in a signal handler.
    std::atomic<uint32_t> cancellations = 0;
};
