// The options of every command that runs a model: which model, where, and with what limits.
#pragma once

#include "common_options.hpp"
#include "engine.hpp"
#include "model_options.hpp"

namespace backplane {

// A model at work, with the plugins that must outlive it.
class RunningModel {
public:
    RunningModel(const Model &model, const CommonOptions &common, const std::string &device_text,
                 const EngineOptions &options);

    Engine &engine() { return engine_; }

private:
    Registry registry_;
    Engine engine_;
};

struct EngineFlags {
    explicit EngineFlags(CommandLine &line);

    // Says on standard error where the model went.
    RunningModel start(const Model &loaded) const;

    CommonOptions common;
    ModelOptions model;
    EngineOptions options; // a command adds what it needs before it starts
    std::string device_text;
};

} // namespace backplane
