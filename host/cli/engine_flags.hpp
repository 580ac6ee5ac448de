// The options of every command that runs a model: which model, where, and with what limits.
#pragma once

#include "cluster_flag.hpp"
#include "common_options.hpp"
#include "engine.hpp"
#include "model_options.hpp"
#include "profiler.hpp"

namespace backplane {

struct EngineFlags;

// A model at work, with the plugins that must outlive it.
class RunningModel {
public:
    RunningModel(const Model &model, const EngineFlags &flags, const EngineOptions &options);

    Engine &engine() { return *engine_; }
    const Registry &registry() const { return registry_; }

    // Unloads the model, and reports the profile if one was asked for.
    void finish();

private:
    void load_with_draft_model(const Model &model, const EngineFlags &flags, EngineOptions options);

    std::optional<Profiler> profiler_;
    Registry registry_;
    std::vector<Device> devices_;
    uint32_t threads_;
    std::unique_ptr<Model> draft_model_;
    std::unique_ptr<Engine> engine_;
};

struct EngineFlags {
    // A command that does not generate text takes no draft model.
    explicit EngineFlags(CommandLine &line, bool generates = true);

    // Says on standard error where the model went.
    RunningModel start(const Model &loaded) const;

    ClusterFlag cluster;
    CommonOptions common;
    ModelOptions model;
    EngineOptions options; // a command adds what it needs before it starts
    std::string device_text;
    std::filesystem::path draft_path;             // empty for no draft model
    std::optional<std::filesystem::path> profile; // empty for no trace

private:
    bp_type value_type_ = BP_TYPE_F16;
};

} // namespace backplane
