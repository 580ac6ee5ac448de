#include "residences.hpp"

#include <algorithm>

#include <fmt/core.h>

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

Residences::Residences(const Placement &placement, std::span<const WeightSource> sources,
                       std::span<const Device> devices, uint32_t threads, FileWatch &files)
    : graph_(placement.graph), shared_sessions_(placement.sessions),
      sources_(sources.begin(), sources.end()), devices_(devices), threads_(threads), files_(files),
      homes_(devices.size()) {}

// Slots come after their experts in the table, and the CPU, which lends, is the last device.
Residences::~Residences() {
    for (Residence &home : homes_) {
        while (!home.weights.empty()) {
            home.weights.pop_back();
        }
    }
}

Residences::Residence &Residences::open(uint32_t device) {
    Residence &home = homes_[device];
    if (!home.session) {
        std::shared_ptr<Session> &session =
            shared_sessions_ ? (*shared_sessions_)[devices_[device].id] : home.session;
        if (!session) {
            session = std::make_shared<Session>(devices_[device], threads_);
        }
        home.session = session;
        home.weights.resize(graph_.weights.size());
        home.caches.resize(graph_.caches.size());
    }
    return home;
}

void Residences::add_weight(uint32_t device, uint32_t weight, const bp_weight_info &info) {
    Residence &home = homes_[device];
    const uint64_t bytes = bp_weight_bytes(&info);
    Weight &added =
        home.weights[weight].emplace(*home.session, info, files_.follow(sources_[weight], bytes));

    const Residence &cpu = homes_.back();
    if ((info.hints & BP_WEIGHT_STREAM) && &home != &cpu) {
        streamed_bytes_ += bytes;
        if (cpu.session && cpu.weights[weight] &&
            added.borrow(devices_[device], *cpu.weights[weight], devices_.back())) {
            borrowed_bytes_ += bytes;
        }
    }
}

Program Residences::compile(const Part &part) {
    Residence &home = open(part.device);
    std::vector<uint32_t> new_weights;
    std::vector<uint32_t> new_caches;
    try {
        for (const bp_node &node : part.nodes) {
            for (const uint32_t weight : node.weights) {
                if (weight != BP_NONE && !home.weights[weight]) {
                    add_weight(part.device, weight, graph_.weights[weight]);
                    new_weights.push_back(weight);
                }
            }
            if (node.cache != BP_NONE && !home.caches[node.cache]) {
                require_unplaced(node.cache, devices_[part.device]);
                home.caches[node.cache].emplace(*home.session, graph_.caches[node.cache]);
                new_caches.push_back(node.cache);
            }
        }
        return {*home.session, part.view(graph_), handles_of(home.weights),
                handles_of(home.caches)};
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

bp_weight *Residences::make_slots(uint32_t device, uint32_t experts, uint32_t slots,
                                  uint32_t count) {
    Residence &home = open(device);
    if (!home.weights[experts]) {
        bp_weight_info info = graph_.weights[experts];
        info.hints |= info.depth > 1 ? uint32_t{BP_WEIGHT_STREAM} : 0;
        add_weight(device, experts, info);
    }
    return home.weights[slots].emplace(*home.session, *home.weights[experts], count).handle();
}

// The GPUs come first, and so give back what they have borrowed.
void Residences::prepare_for(const Graph &graph, std::span<const Part> parts) {
    for (uint32_t device = 0; device < homes_.size(); ++device) {
        std::vector<bool> is_kept(graph.weights.size());
        for (const Part &part : parts) {
            for (const bp_node &node : part.nodes) {
                for (const uint32_t weight : node.weights) {
                    if (part.device == device && weight != BP_NONE) {
                        is_kept[weight] = true;
                    }
                }
            }
        }
        std::vector<std::optional<Weight>> &weights = homes_[device].weights;
        for (size_t weight = 0; weight < weights.size(); ++weight) {
            const bool has_streamed =
                device + 1 < homes_.size() && (graph_.weights[weight].hints & BP_WEIGHT_STREAM);
            if (!is_kept[weight] || has_streamed) {
                weights[weight].reset();
            }
        }
        weights.resize(graph.weights.size());
    }
    streamed_bytes_ = borrowed_bytes_ = 0;
}

// A part that its device refused takes its caches to the CPU. Later parts that need them are then
// refused here, and so follow it.
void Residences::require_unplaced(uint32_t cache, const Device &device) const {
    for (const Residence &other : homes_) {
        if (other.session && other.caches[cache]) {
            throw DeviceError(
                BP_UNSUPPORTED, device,
                fmt::format("needs a cache that {} holds; run on the CPU alone with --device none",
                            other.session->device().id));
        }
    }
}

void Residences::copy_page(uint32_t group, uint32_t from, uint32_t to) {
    for (Residence &home : homes_) {
        for (size_t index = 0; index < home.caches.size(); ++index) {
            if (home.caches[index] && graph_.caches[index].page_table == group) {
                home.caches[index]->copy_page(from, to);
            }
        }
    }
}

bool Residences::cpu_has_caches() const {
    return std::ranges::any_of(homes_.back().caches,
                               [](const auto &cache) { return cache.has_value(); });
}

void Residences::log_loans() const {
    if (streamed_bytes_ != 0) {
        log_verbose(fmt::format("{} of {} streamed KiB go straight from the CPU's copy, and the "
                                "rest are read from the file",
                                borrowed_bytes_ >> 10, streamed_bytes_ >> 10));
    }
}

} // namespace backplane
