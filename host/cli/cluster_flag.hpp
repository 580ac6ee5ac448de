// --cluster: this process is one rank of an MPI job.
#pragma once

#include <memory>

#include "common_options.hpp"
#include "engine.hpp"
#include "json_output.hpp"

namespace backplane {

struct EngineFlags;

class ClusterRank {
public:
    virtual ~ClusterRank() = default;

    // Returns on rank 0, which runs the command. Any other rank computes its layers for that one,
    // and exits with it.
    virtual void take_place(const EngineFlags &flags) = 0;

    // For rank 0: has every rank load its layers.
    virtual std::unique_ptr<Engine> start(const Model &model, const std::vector<Device> &devices,
                                          const EngineOptions &options) = 0;

    // Those that `start` gave to this rank.
    virtual std::span<const WeightSource> own_weights() const = 0;

    // All ranks call it. Rank 0 gets what `report` gave on each, as {"host", "report"}, and the
    // others get nothing.
    virtual std::vector<Json> gather(const Settings &settings,
                                     const std::function<Json()> &report) = 0;
};

// cluster.cpp defines it in the helper. In any other program, it becomes that helper.
ClusterRank &join_cluster(const CommandLine &line);

// Declared before the other groups of options, it spares them from acting in both programs.
struct ClusterFlag {
    explicit ClusterFlag(CommandLine &line) {
        line.flag("--cluster", is_given,
                  "Spread the work over the ranks that mpirun or srun started");
        line.when_parsed([this, &line] { rank = is_given ? &join_cluster(line) : nullptr; });
    }
    ClusterFlag(const ClusterFlag &) = delete;
    ClusterFlag &operator=(const ClusterFlag &) = delete;

    bool is_given = false;
    ClusterRank *rank = nullptr;
};

} // namespace backplane
