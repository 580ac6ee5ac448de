// The models that are on this machine: in a folder, in the Hugging Face cache, and in Ollama's
// store. Nothing here opens a model or uses the network.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace backplane::hub {

enum class Store { folder, hub, ollama };

struct LocalModel {
    std::string name;           // which no other model has
    std::filesystem::path path; // to load
    Store store = Store::folder;
    uint64_t bytes = 0;
    int64_t modified = 0; // in seconds since 1970

    std::filesystem::path root{};     // a folder, or a snapshot of the cache
    std::vector<std::string> files{}; // below the root
    std::string other_name{};         // which also finds it; may be empty

    // What the store says of it. Each may be empty.
    std::filesystem::path projector{};
    std::string problem{}; // why it must not run
    std::string notice{};  // what its user should know
};

// `folder` may be empty. A store that is missing or cannot be read has no models.
std::vector<LocalModel> list_local_models(const std::filesystem::path &folder);

// Returns the one model that the name stands for, or null. It need not have the right case, and may
// leave out a tag or a quant where only one fits.
const LocalModel *find_local_model(std::span<const LocalModel> models, const std::string &name);

// Deletes the files that no other of `models` uses, and returns their size. Throws for a model of
// Ollama's store.
uint64_t remove_local_model(const LocalModel &model, std::span<const LocalModel> models);

} // namespace backplane::hub
