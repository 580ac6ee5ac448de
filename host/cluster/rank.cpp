#include "rank.hpp"

#include <cstdlib>

#include <fmt/core.h>

#include "affinity.hpp"
#include "chain.hpp"
#include "fingerprint.hpp"
#include "release.hpp"

namespace backplane::cluster {

// Runs work in which a failure reaches every rank.
template <class Work>
std::invoke_result_t<Work> Rank::together(Work work) {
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

Rank::Rank() {
    set_log_sink([this](LogLevel level, std::string_view message) { log(level, message); });
}
Rank::~Rank() {
    set_log_sink({});
}

void Rank::take_place(const Settings &settings, const FollowerOptions &follower) {
    meet(settings);
    if (world_.rank() == 0) {
        owes_last_order_ = true;
        return;
    }
    for (Json order = world_.broadcast({}); !order.is_null(); order = world_.broadcast({})) {
        try {
            follow(settings, follower, order);
        } catch (const JobFailure &) {
            continue; // rank 0 reports it
        }
    }
    std::exit(leave(0));
}

std::unique_ptr<Engine> Rank::start(const Model &model, const std::vector<Device> &devices,
                                    const EngineOptions &options) {
    const ModelGraph graph = build_model_graph(model, options.candidates, options.context);
    world_.broadcast({{"candidates", options.candidates}, {"context", options.context}});
    require_same_model([&] { return fingerprint(model); });
    return std::make_unique<Engine>(graph, [&](const ModelGraph &) {
        Stage stage(world_, graph, devices, options);
        own_weights_ = stage.weight_sources();
        return std::make_unique<Chain>(std::move(stage));
    });
}

std::vector<Json> Rank::gather(const Settings &settings, const std::function<Json()> &report) {
    meet(settings);
    std::vector<Json> reports = together([&] {
        return world_.agree(
            [&] { return Json{{"host", world_.host(world_.rank())}, {"report", report()}}; });
    });
    return world_.rank() == 0 ? reports : std::vector<Json>();
}

int Rank::leave(int status) {
    if (owes_last_order_) {
        world_.broadcast({});
    } else if (status != 0 && !all_have_failed_) {
        world_.abort();
    }
    watchdog_.reset();
    world_.finish();
    return status;
}

void Rank::meet(const Settings &settings) {
    together([&] {
        world_.require_same(
            release,
            fmt::format("its release, {}, is not that of rank 0; install the same on every machine",
                        release()));
    });
    watchdog_.emplace(world_, world_.broadcast(settings.seconds("cluster.timeout")).get<double>());

    const auto [claims, own] = world_.among_neighbours(claimable_cores());
    keep_to_cores(share_out(claims)[own]);
}

void Rank::require_same_model(const std::function<Json()> &open) const {
    world_.require_same(
        open,
        fmt::format("its model is not that of {}; give every rank the same file", world_.name(0)));
}

void Rank::follow(const Settings &settings, const FollowerOptions &follower,
                  const Json &order) const {
    Model model;
    ModelGraph graph;
    std::optional<Registry> registry;
    std::vector<Device> devices;
    EngineOptions options;
    require_same_model([&] {
        model = follower.load_model();
        graph = build_model_graph(model, order["candidates"], order["context"]);
        registry.emplace(follower.open_registry());
        devices = choose_devices(*registry, follower.device_text);
        options = with_settings(follower.engine, settings);
        return fingerprint(model);
    });
    Stage stage(world_, graph, devices, options);
    follower.finish_loading(model, stage.weight_sources());
    stage.follow();
}

// Only rank 0 tells how things go. Trouble gets the name of its rank, unless it has one.
void Rank::log(LogLevel level, std::string_view message) const {
    if (level == LogLevel::info) {
        if (world_.rank() == 0) {
            write_to_standard_error(level, message);
        }
    } else if (message.starts_with("rank ")) {
        write_to_standard_error(level, message);
    } else {
        write_to_standard_error(level, fmt::format("{}: {}", world_.name(world_.rank()), message));
    }
}

} // namespace backplane::cluster
