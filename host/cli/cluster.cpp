// The cluster helper: the whole program, as one rank of an MPI job.
//
// Rank 0 runs the command as it would alone. The others wait for its orders, each of which is to
// load a model or to end, so that whatever rank 0 refuses is reported once.
#include <cstdlib>

#include <fmt/core.h>

#include "affinity.hpp"
#include "chain.hpp"
#include "commands.hpp"
#include "engine_flags.hpp"
#include "fingerprint.hpp"
#include "log.hpp"
#include "machine_share.hpp"
#include "release.hpp"
#include "watchdog.hpp"

namespace backplane {
namespace {

using namespace cluster;

class Rank final : public ClusterRank {
public:
    Rank() {
        set_log_sink([this](LogLevel level, std::string_view message) { log(level, message); });
    }
    ~Rank() override { set_log_sink({}); }

    void take_place(const EngineFlags &flags) override {
        meet(flags.common.settings);
        if (world_.rank() == 0) {
            owes_last_order_ = true;
            return;
        }
        for (Json order = world_.broadcast({}); !order.is_null(); order = world_.broadcast({})) {
            try {
                follow(flags, order);
            } catch (const JobFailure &) {
                continue; // rank 0 reports it
            }
        }
        std::exit(leave(0));
    }

    std::unique_ptr<Engine> start(const Model &model, const std::vector<Device> &devices,
                                  const EngineOptions &options) override {
        const std::vector<double> &split = options.split;
        if (!split.empty() &&
            (std::ssize(split) != world_.size() || std::ranges::min(split) == 0)) {
            throw UsageError(
                fmt::format("-ts needs a share above 0 for each of the {} ranks", world_.size()));
        }
        const ModelGraph graph = build_model_graph(model, options.candidates, options.context);
        world_.broadcast({{"candidates", options.candidates}, {"context", options.context}});
        require_same_model([&] { return fingerprint(model); });
        return std::make_unique<Engine>(graph, [&](const ModelGraph &) {
            Stage stage(world_, graph, devices, options);
            own_weights_ = stage.weight_sources();
            return std::make_unique<Chain>(std::move(stage));
        });
    }

    std::span<const WeightSource> own_weights() const override { return own_weights_; }

    std::vector<Json> gather(const Settings &settings,
                             const std::function<Json()> &report) override {
        meet(settings);
        std::vector<Json> reports = together([&] {
            return world_.agree(
                [&] { return Json{{"host", world_.host(world_.rank())}, {"report", report()}}; });
        });
        return world_.rank() == 0 ? reports : std::vector<Json>();
    }

    // A rank that failed on its own takes the others with it, since they would wait for ever.
    int leave(int status) {
        if (owes_last_order_) {
            world_.broadcast({});
        } else if (status != 0 && !all_have_failed_) {
            world_.abort();
        }
        watchdog_.reset();
        world_.finish();
        return status;
    }

private:
    // For work in which a failure reaches every rank.
    template <class Work>
    std::invoke_result_t<Work> together(Work work) {
        try {
            return work();
        } catch (const JobFailure &) {
            all_have_failed_ = true;
            if (world_.rank() != 0) {
                std::exit(leave(0));
            }
            throw;
        }
    }

    void meet(const Settings &settings) {
        together([&] {
            world_.require_same(
                release,
                fmt::format(
                    "its release, {}, is not that of rank 0; install the same on every machine",
                    release()));
        });
        watchdog_.emplace(world_,
                          world_.broadcast(settings.seconds("cluster.timeout")).get<double>());

        const auto [claims, own] = world_.among_neighbours(claimable_cores());
        keep_to_cores(share_out(claims)[own]);
    }

    void require_same_model(const std::function<Json()> &open) const {
        world_.require_same(
            open, fmt::format("its model is not that of {}; give every rank the same file",
                              world_.name(0)));
    }

    void follow(const EngineFlags &flags, const Json &order) const {
        Model model;
        ModelGraph graph;
        std::optional<Registry> registry;
        std::vector<Device> devices;
        EngineOptions options;
        require_same_model([&] {
            model = flags.model.load();
            graph = build_model_graph(model, order["candidates"], order["context"]);
            registry.emplace(flags.common.open_registry(flags.device_text));
            devices = choose_devices(*registry, flags.device_text);
            options = with_settings(flags.options, flags.common.settings);
            return fingerprint(model);
        });
        Stage stage(world_, graph, devices, options);
        flags.model.finish_loading(model, stage.weight_sources());
        stage.follow();
    }

    // Only rank 0 tells how things go. Trouble gets the name of its rank, unless it has one.
    void log(LogLevel level, std::string_view message) const {
        if (level == LogLevel::info) {
            if (world_.rank() == 0) {
                write_to_standard_error(level, message);
            }
        } else if (message.starts_with("rank ")) {
            write_to_standard_error(level, message);
        } else {
            write_to_standard_error(level,
                                    fmt::format("{}: {}", world_.name(world_.rank()), message));
        }
    }

    World world_;
    std::optional<Watchdog> watchdog_;
    std::vector<WeightSource> own_weights_;
    bool owes_last_order_ = false;
    bool all_have_failed_ = false;
};

std::optional<Rank> this_rank;

} // namespace

ClusterRank &join_cluster(const CommandLine &) {
    return this_rank.emplace();
}

} // namespace backplane

int main(int argc, char **argv) {
    using backplane::this_rank;
    const int status = backplane::run_program(argc, argv);
    return this_rank ? this_rank->leave(status) : status;
}
