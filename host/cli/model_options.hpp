// The options that say which model to use, and how to read it.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "addition_flags.hpp"
#include "local_models.hpp"
#include "metadata_flags.hpp"
#include "session.hpp"

namespace backplane {

class ModelOptions {
public:
    ModelOptions(CommandLine &line, CommonOptions &common);
    ModelOptions(const ModelOptions &) = delete;
    ModelOptions &operator=(const ModelOptions &) = delete;

    bool names_model() const { return !name_.empty() || !path_.empty() || !repository_.empty(); }

    // Returns the name by which the model was asked for, unless that was its path or -hf.
    std::optional<std::string> given_name() const;

    bool names_folder() const { return folder_.is_given; }

    // Returns the path of the model that the options name, which it downloads if it has to.
    std::filesystem::path locate() const;

    // Opens a model as the options say. From here on, a long read of its weights shows progress.
    // Any thread may call it.
    Model read(const std::filesystem::path &path) const;

    Model load() const;

    LoadOptions load_options() const { return {.map = !no_mmap_}; }

    // For when the plugins have their weights: ends the progress, and honours --mlock.
    // `used` names the weights of this process, unless it has them all.
    void finish_loading(const Model &model, std::span<const WeightSource> used = {}) const;

private:
    class Reads;
    struct CountedRead;

    std::filesystem::path find_or_fetch() const;
    void add_hub_flags(CommandLine &line);
    void settle_model(CommandLine &line);

    const CommonOptions &common_;
    std::string name_; // the positional argument
    std::string path_;
    std::string repository_;
    std::string hub_file_;
    bool no_mmap_ = false;
    bool mlock_ = false;
    ModelsFolderFlag folder_;
    MetadataFlags metadata_;
    AdditionFlags additions_;
    mutable std::filesystem::path located_; // is set before any other thread reads a model
};

} // namespace backplane
