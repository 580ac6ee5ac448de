#include "pipeline.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include <fmt/format.h>

#include "backplane/helpers.h"
#include "log.hpp"

namespace backplane {
namespace {

template <class Object>
auto handles_of(const std::vector<std::optional<Object>> &objects) {
    std::vector<decltype(objects[0]->handle())> handles;
    handles.reserve(objects.size());
    for (const std::optional<Object> &object : objects) {
        handles.push_back(object ? object->handle() : nullptr);
    }
    return handles;
}

} // namespace

Pipeline::Pipeline(Placement placement, std::span<const WeightSource> sources,
                   std::vector<Device> devices, uint32_t threads)
    : placement_(std::move(placement)), devices_(std::move(devices)), residences_(devices_.size()) {
    resident_ = load_routes(placement_.parts, sources, threads);
    streaming_ = load_routes(placement_.streaming_parts, sources, threads);
    files_.finish_loading();
}

std::deque<Route> Pipeline::load_routes(std::span<Part> parts,
                                        std::span<const WeightSource> sources, uint32_t threads) {
    std::deque<Route> routes;
    while (!parts.empty()) {
        const auto count =
            static_cast<size_t>(std::ranges::count(parts, parts[0].subgraph, &Part::subgraph));
        routes.push_back(load_route(parts.first(count), sources, threads));
        parts = parts.subspan(count);
    }
    return routes;
}

Route Pipeline::load_route(std::span<Part> parts, std::span<const WeightSource> sources,
                           uint32_t threads) {
    std::vector<Program> programs;
    const auto cpu = static_cast<uint32_t>(devices_.size() - 1);
    for (Part &part : parts) {
        try {
            programs.push_back(load(part, sources, devices_[part.device], threads));
        } catch (const DeviceError &error) {
            if (error.status() != BP_UNSUPPORTED || part.device == cpu ||
                !placement_.cpu_takes_refused_parts) {
                throw;
            }
            if (!std::exchange(has_warned_, true)) {
                log_warning(fmt::format("{}; {} takes that part", error.what(), devices_[cpu].id));
            }
            part.device = cpu;
            programs.push_back(load(part, sources, devices_[cpu], threads));
        }
    }
    return {placement_.graph, parts, std::move(programs)};
}

Program Pipeline::load(const Part &part, std::span<const WeightSource> sources,
                       const Device &device, uint32_t threads) {
    const Graph &graph = placement_.graph;
    Residence &home = residences_[part.device];
    if (!home.session) {
        std::shared_ptr<Session> &session =
            placement_.sessions ? (*placement_.sessions)[device.id] : home.session;
        if (!session) {
            session = std::make_shared<Session>(device, threads);
        }
        home.session = session;
        home.weights.resize(graph.weights.size());
        home.caches.resize(graph.caches.size());
    }

    std::vector<uint32_t> new_weights;
    std::vector<uint32_t> new_caches;
    try {
        for (const bp_node &node : part.nodes) {
            for (const uint32_t weight : node.weights) {
                if (weight != BP_NONE && !home.weights[weight]) {
                    const bp_weight_info &info = graph.weights[weight];
                    home.weights[weight].emplace(
                        *home.session, info,
                        files_.follow(sources[weight], bp_weight_bytes(&info)));
                    new_weights.push_back(weight);
                }
            }
            if (node.cache != BP_NONE && !home.caches[node.cache]) {
                require_unplaced(node.cache, device);
                home.caches[node.cache].emplace(*home.session, graph.caches[node.cache]);
                new_caches.push_back(node.cache);
            }
        }
        return {*home.session, part.view(graph), handles_of(home.weights), handles_of(home.caches)};
    } catch (const DeviceError &) {
        // The CPU may take the part, and nothing should then be resident twice.
        for (const uint32_t weight : new_weights) {
            home.weights[weight].reset();
        }
        for (const uint32_t cache : new_caches) {
            home.caches[cache].reset();
        }
        throw;
    }
}

// A part that its device refused takes its caches to the CPU. Later parts that need them are then
// refused here, and so follow it.
void Pipeline::require_unplaced(uint32_t cache, const Device &device) const {
    for (const Residence &other : residences_) {
        if (other.session && other.caches[cache]) {
            throw DeviceError(
                BP_UNSUPPORTED, device,
                fmt::format("needs a cache that {} holds; run on the CPU alone with --device none",
                            other.session->device().id));
        }
    }
}

Capacity Pipeline::capacity() const {
    const std::vector<Part> &parts = placement_.parts;
    const bool is_on_one_device = std::ranges::all_of(
        parts, [&](const Part &part) { return part.device == parts[0].device; });
    return {.context = placement_.context,
            .limits = placement_.graph.limits,
            .page_counts = placement_.page_counts,
            .can_run_ahead = is_on_one_device && !devices_[parts[0].device].is_cpu(),
            .samples = !parts.empty() && parts.back().nodes.back().op == BP_OP_SAMPLE};
}

bool Pipeline::runs_a_part(uint32_t device) const {
    return std::ranges::count(placement_.parts, device, &Part::device) != 0;
}

std::vector<std::string> Pipeline::device_ids() const {
    std::vector<std::string> ids;
    for (uint32_t index = 0; index < devices_.size(); ++index) {
        if (runs_a_part(index) || (index == 0 && has_streamed_)) {
            ids.push_back(devices_[index].id);
        }
    }
    return ids;
}

std::string Pipeline::summary() const {
    const uint32_t all_layers =
        std::reduce(placement_.layer_counts.begin(), placement_.layer_counts.end());
    std::vector<std::string> shares;
    for (uint32_t index = 0; index < devices_.size(); ++index) {
        const Device &device = devices_[index];
        const bool is_used = runs_a_part(index);
        const uint32_t layers = placement_.layer_counts[index];
        const std::string name =
            fmt::format("{} ({}, {})", device.id, device.plugin_name, device.info.description);
        if (is_used && layers > 0) {
            shares.push_back(fmt::format("{} of {} layers on {}", layers, all_layers, name));
        } else if (is_used && placement_.cpu_expert_layers == 0) {
            shares.push_back(fmt::format("unsupported operations on {}", name));
        } else if (!is_used && !device.is_cpu() &&
                   (index != 0 || placement_.streaming_parts.empty())) {
            shares.push_back(fmt::format("nothing on {}", name));
        }
    }
    if (placement_.cpu_expert_layers != 0) {
        shares.push_back(fmt::format("experts of {} layers on {}", placement_.cpu_expert_layers,
                                     devices_.back().id));
    }
    if (!placement_.streaming_parts.empty()) {
        shares.push_back(fmt::format("batches of {} tokens or more stream through {}",
                                     placement_.stream_from, devices_[0].id));
    }
    return fmt::to_string(fmt::join(shares, "; "));
}

void Pipeline::copy_page(uint32_t group, uint32_t from, uint32_t to) {
    for (Residence &home : residences_) {
        for (size_t index = 0; index < home.caches.size(); ++index) {
            if (home.caches[index] && placement_.graph.caches[index].page_table == group) {
                home.caches[index]->copy_page(from, to);
            }
        }
    }
}

// Only the CPU's caches take their memory as they fill.
bool Pipeline::can_touch_new_pages() const {
    const auto &caches = residences_.back().caches;
    return std::ranges::none_of(caches, [](const auto &cache) { return cache.has_value(); }) ||
           !is_overdrawn(devices_.back());
}

void Pipeline::start_profile(Profile &profile) {
    for (std::deque<Route> *routes : {&resident_, &streaming_}) {
        for (Route &route : *routes) {
            route.start_profile(profile);
        }
    }
}

void Pipeline::submit(uint32_t subgraph, const bp_step &step) {
    files_.check();
    const bool streams = !streaming_.empty() && step.token_count >= placement_.stream_from;
    Route &route = (streams ? streaming_ : resident_).at(subgraph);
    route.submit(step);
    in_flight_.push(&route);
    has_streamed_ |= streams;
}

void Pipeline::wait() {
    Route &route = *in_flight_.front();
    in_flight_.pop();
    route.wait();
    files_.check();
}

} // namespace backplane
