// The models on this machine, by name.
#pragma once

#include "catalog.hpp"
#include "common_options.hpp"
#include "model_facts.hpp"

namespace backplane {

// --models-dir, which overrides the setting models_dir.
struct ModelsFolderFlag {
    ModelsFolderFlag(CommandLine &line, CommonOptions &common);
    ModelsFolderFlag(const ModelsFolderFlag &) = delete;
    ModelsFolderFlag &operator=(const ModelsFolderFlag &) = delete;

    bool is_given = false;
};

std::vector<hub::LocalModel> list_local_models(const Settings &settings);

// Returns the path of the model that `list` shows under this name. A path that exists, and any name
// that is unknown, is returned as it is.
std::filesystem::path locate_local_model(const std::string &name, const Settings &settings);

// Takes OWNER/REPO[:QUANT] and a URL on Hugging Face too, and downloads those if it has to.
std::filesystem::path locate_model(const std::string &name, const Settings &settings);

// Returns the projector that was downloaded with this model, to Hugging Face's cache or to Ollama's
// store, or else an empty path.
std::filesystem::path find_projector(const std::filesystem::path &model, const Settings &settings);

struct Examination {
    ModelFacts facts;
    std::string problem; // that keeps the model from running; empty if there is none
};

// Reads all of the model but its weights.
Examination examine(const hub::LocalModel &model);

std::string size_text(uint64_t bytes);

// Prints rows of cells in columns, with the first as their heading.
void print_columns(const std::vector<std::vector<std::string>> &rows);

} // namespace backplane
