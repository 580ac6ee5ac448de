// The life of one process of an MPI job.
//
// Rank 0 runs the command as it would alone. The others wait for its orders, each of which is to
// load a model or to end, so that whatever rank 0 refuses is reported once.
#pragma once

#include "engine.hpp"
#include "log.hpp"
#include "registry.hpp"
#include "watchdog.hpp"

namespace backplane::cluster {

// Tells a rank after the first how to get its model and its devices.
struct FollowerOptions {
    std::function<Model()> load_model;
    std::function<Registry()> open_registry;
    std::function<void(const Model &, std::span<const WeightSource> used)> finish_loading;
    std::string device_text;
    EngineOptions engine;
};

class Rank {
public:
    Rank();
    ~Rank();

    int job_size() const { return world_.size(); }

    // Returns on rank 0. Any other rank computes its layers for that one, and exits with it.
    void take_place(const Settings &settings, const FollowerOptions &follower);

    // Rank 0 calls this to have every rank load its layers.
    std::unique_ptr<Engine> start(const Model &model, const std::vector<Device> &devices,
                                  const EngineOptions &options);
    std::span<const WeightSource> own_weights() const { return own_weights_; }

    // Every rank calls this. Rank 0 gets what `report` gave on each, and the others get nothing.
    std::vector<Json> gather(const Settings &settings, const std::function<Json()> &report);

    // A rank that failed on its own takes the others with it, since they would wait for ever.
    int leave(int status);

private:
    template <class Work>
    std::invoke_result_t<Work> together(Work work);
    void meet(const Settings &settings);
    void require_same_model(const std::function<Json()> &open) const;
    void follow(const Settings &settings, const FollowerOptions &follower, const Json &order) const;
    void log(LogLevel level, std::string_view message) const;

    World world_;
    std::optional<Watchdog> watchdog_;
    std::vector<WeightSource> own_weights_;
    bool owes_last_order_ = false;
    bool all_have_failed_ = false;
};

} // namespace backplane::cluster
