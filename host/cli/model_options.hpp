// -m, -hf, --no-mmap and --mlock: which model, and how to read it.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "command_line.hpp"
#include "model.hpp"
#include "session.hpp"

namespace backplane {

class ModelOptions {
public:
    explicit ModelOptions(CommandLine &line);
    ModelOptions(const ModelOptions &) = delete;
    ModelOptions &operator=(const ModelOptions &) = delete;

    // Downloads the model first, if it has to. From here on, a long read of its weights shows
    // progress.
    Model load() const;

    LoadOptions load_options() const { return {.map = !no_mmap_}; }

    // For when the plugins have their weights: ends the progress, and honours --mlock.
    // `used` names the weights of this process, unless it has them all.
    void finish_loading(const Model &model, std::span<const WeightSource> used = {}) const;

private:
    class Reads;

    std::filesystem::path path_;
    std::string repository_;
    bool no_mmap_ = false;
    bool mlock_ = false;
    mutable std::shared_ptr<Reads> reads_; // of the model that was loaded last
};

} // namespace backplane
