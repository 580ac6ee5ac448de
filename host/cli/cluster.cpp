// The cluster helper is the whole program, with its flags handed to one rank of an MPI job.
#include <fmt/core.h>

#include "commands.hpp"
#include "engine_flags.hpp"
#include "rank.hpp"

namespace backplane {
namespace {

struct JoinedRank final : ClusterRank {
    void take_place(const EngineFlags &flags) override {
        rank.take_place(
            flags.common.settings,
            {.load_model = [&] { return flags.model.load(); },
             .open_registry = [&] { return flags.common.open_registry(flags.device_text); },
             .finish_loading = std::bind_front(&ModelOptions::finish_loading, &flags.model),
             .device_text = flags.device_text,
             .engine = flags.options});
    }

    std::unique_ptr<Engine> start(const Model &model, const std::vector<Device> &devices,
                                  const EngineOptions &options) override {
        const std::vector<double> &split = options.split;
        if (!split.empty() &&
            (std::ssize(split) != rank.job_size() || std::ranges::min(split) == 0)) {
            throw UsageError(
                fmt::format("-ts needs a share above 0 for each of the {} ranks", rank.job_size()));
        }
        return rank.start(model, devices, options);
    }

    std::span<const WeightSource> own_weights() const override { return rank.own_weights(); }

    std::vector<Json> gather(const Settings &settings,
                             const std::function<Json()> &report) override {
        return rank.gather(settings, report);
    }

    cluster::Rank rank;
};

std::optional<JoinedRank> this_rank;

} // namespace

ClusterRank &join_cluster(const CommandLine &) {
    return this_rank.emplace();
}

} // namespace backplane

int main(int argc, char **argv) {
    using backplane::this_rank;
    const int status = backplane::run_program(argc, argv);
    return this_rank ? this_rank->rank.leave(status) : status;
}
