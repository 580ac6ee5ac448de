// The options of every command that runs a model: which model, where, and with what limits.
#pragma once

#include "cluster_flag.hpp"
#include "common_options.hpp"
#include "engine.hpp"
#include "log_flags.hpp"
#include "model_options.hpp"
#include "profiler.hpp"

namespace backplane {

struct EngineFlags;

// A model at work, with the plugins that must outlive it.
class RunningModel {
public:
    // Opens the plugins, and chooses the devices that the flags name.
    RunningModel(const Model &model, const EngineFlags &flags, const EngineOptions &options);

    // Uses devices whose registry the caller keeps.
    RunningModel(const Model &model, const EngineFlags &flags, const EngineOptions &options,
                 std::vector<Device> devices);

    Engine &engine() { return *engine_; }

    // Unloads the model, and reports the profile if one was asked for.
    void finish();

private:
    void load(const Model &model, const EngineFlags &flags, const EngineOptions &options);
    void load_with_draft_model(const Model &model, const EngineFlags &flags, EngineOptions options);

    std::optional<Profiler> profiler_;
    std::optional<Registry> registry_;
    std::vector<Device> devices_;
    uint32_t threads_;
    std::unique_ptr<Model> draft_model_;
    std::unique_ptr<Engine> engine_;
};

struct EngineFlags {
    // A command that does not generate text takes no draft model.
    explicit EngineFlags(CommandLine &line, bool generates = true);

    // Returns `options` with what the settings decide.
    EngineOptions chosen_options() const;

    // Says on standard error where the model went.
    RunningModel start(const Model &loaded) const;

    ClusterFlag cluster;
    CommonOptions common;
    LogFlags log;
    ModelOptions model;
    EngineOptions options; // a command adds what it needs before it starts
    std::string device_text;
    std::function<std::filesystem::path()> locate_draft; // empty for no draft model
    std::optional<std::filesystem::path> profile;        // empty for no trace

private:
    void add_draft_flags(CommandLine &line);
    void add_cache_flags(CommandLine &line);
    void add_split_flags(CommandLine &line);

    bool generates_;
    std::optional<bp_type> key_type_;
    std::optional<bp_type> value_type_;
    bool uses_one_gpu_ = false;
    uint8_t main_gpu_ = 0;
};

} // namespace backplane
