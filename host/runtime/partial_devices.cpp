#include "partial_devices.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "device_limits.hpp"
#include "log.hpp"
#include "node_devices.hpp"
#include "partition.hpp"

namespace backplane {
namespace {

// The CPU multiplies a token by this many bytes in the time of one trip to a device and back.
constexpr double trip_bytes = 4 << 20;

// A device with fewer declined nodes than this has no gap in its layers.
size_t least_gaps(const ModelGraph &model) {
    return std::max(1U, model.layer_count / 2);
}

} // namespace

void leave_short_runs(const Graph &graph, std::span<const uint32_t> wished,
                      std::span<const Device> devices, std::vector<uint32_t> &node_devices) {
    const auto cpu = static_cast<uint32_t>(devices.size() - 1);
    std::vector<bool> is_partial(devices.size());
    for (size_t i = 0; i < wished.size(); ++i) {
        if (node_devices[i] != wished[i] && graph.nodes[i].op != BP_OP_SAMPLE &&
            !devices[wished[i]].is_named) {
            is_partial[wished[i]] = true;
        }
    }
    if (std::ranges::count(is_partial, true) == 0) {
        return;
    }

    std::vector<size_t> writers(graph.values.size());
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
        writers[graph.nodes[i].output] = i;
    }
    for (const Part &part : partition(graph, node_devices)) {
        double bytes = 0;
        bool has_cache = false; // which other runs may share
        for (const bp_node &node : part.nodes) {
            bytes += multiplied_bytes(graph, node);
            has_cache |= node.cache != BP_NONE;
        }
        if (is_partial[part.device] && !has_cache && bytes < trip_bytes) {
            for (const bp_node &node : part.nodes) {
                node_devices[writers[node.output]] = cpu;
            }
        }
    }
}

bool is_worth_using(const PlacementTask &task, const Graph &graph, uint32_t device) {
    const Device &tried = task.devices[device];
    if (tried.is_named) {
        return true;
    }
    const std::vector<uint32_t> wished(graph.nodes.size(), device);
    std::vector<uint32_t> node_devices =
        assign_nodes(graph, task.model.node_layers, wished, task.devices);
    size_t gaps = 0;
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
        gaps += node_devices[i] != device && task.model.node_layers[i] < task.model.layer_count;
    }
    if (gaps < least_gaps(task.model)) {
        return true;
    }

    leave_short_runs(graph, wished, task.devices, node_devices);
    double bytes = 0;
    const bp_node *largest = nullptr;
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
        const bp_node &node = graph.nodes[i];
        if (node_devices[i] == device) {
            bytes += multiplied_bytes(graph, node);
            if (node.op == BP_OP_MATMUL &&
                (!largest || multiplied_bytes(graph, node) > multiplied_bytes(graph, *largest))) {
                largest = &node;
            }
        }
    }
    const auto trips = std::ranges::count(partition(graph, node_devices), device, &Part::device);
    const char *reason = nullptr;
    if (bytes <= trip_bytes * static_cast<double>(trips)) {
        reason = "what it supports is too little work for the trips there and back";
    } else if (largest && !outruns(tried, task.devices.back(), graph.weights[largest->weights[0]],
                                   task.options.threads)) {
        reason = "it lacks some operations, and multiplies no faster than the CPU";
    }
    if (reason) {
        log_verbose(fmt::format("{} gets no nodes: {}; --device {} uses it all the same", tried.id,
                                reason, tried.id));
    }
    return !reason;
}

} // namespace backplane
