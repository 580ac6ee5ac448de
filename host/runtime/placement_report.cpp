#include "placement_report.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include <fmt/format.h>

#include "log.hpp"
#include "node_devices.hpp"

namespace backplane {
namespace {

bool runs_any(std::span<const Part> parts, uint32_t device) {
    return std::ranges::count(parts, device, &Part::device) != 0;
}

// Returns what a device has, or nothing if another clause of the line tells that.
std::optional<std::string> share_of(const Placement &placement, std::span<const Device> devices,
                                    uint32_t index) {
    const std::vector<uint32_t> &counts = placement.layer_counts;
    const bool is_cpu = index + 1 == devices.size();
    if (!runs_any(placement.parts, index)) {
        return is_cpu || runs_any(placement.streaming_parts, index)
                   ? std::nullopt
                   : std::optional<std::string>("nothing");
    }
    if (counts[index] > 0) {
        return fmt::format("{} of {} layers", counts[index],
                           std::reduce(counts.begin(), counts.end()));
    }
    if (!is_cpu) {
        return "some operations";
    }
    const bool is_explained = placement.cpu_expert_layers != 0 || placement.cpu_holds_tables ||
                              placement.ruled_weights != 0;
    return is_explained && placement.declined_nodes == 0
               ? std::nullopt
               : std::optional<std::string>("unsupported operations");
}

// Returns such a text as "rms_norm (13 nodes), matmul q4_0 (1 node)".
std::string declined_operations(const Graph &graph, const Device &device) {
    const bp_graph view = graph.view();
    std::map<std::string, size_t> counts;
    for (const bp_node &node : graph.nodes) {
        if (graph.subgraph_of(node.output) == 0 && !device.supports(view, node)) {
            std::string name(operation_name(node.op));
            if (node.op == BP_OP_EMBED || used_share(graph, node) > 0) {
                name += fmt::format(" {}", bp_traits(graph.weights[node.weights[0]].type).name);
            }
            ++counts[name];
        }
    }
    std::vector<std::string> entries;
    entries.reserve(counts.size());
    for (const auto &[name, count] : counts) {
        entries.push_back(fmt::format("{} ({} node{})", name, count, count == 1 ? "" : "s"));
    }
    return fmt::to_string(fmt::join(entries, ", "));
}

size_t split_count(std::span<const Part> parts) {
    return static_cast<size_t>(std::ranges::count(parts, 0U, &Part::subgraph) - 1);
}

} // namespace

std::string placement_line(const Placement &placement, std::span<const Device> devices) {
    const std::string &cpu = devices.back().id;
    const std::string &streamer = devices[placement.streaming_device].id;
    std::vector<std::string> clauses;
    for (uint32_t index = 0; index < devices.size(); ++index) {
        if (const std::optional<std::string> share = share_of(placement, devices, index)) {
            const Device &device = devices[index];
            clauses.push_back(fmt::format("{} on {} ({}, {})", *share, device.id,
                                          device.plugin_name, device.info.description));
        }
    }
    if (placement.gpu_holds_caches) {
        clauses.push_back(fmt::format("their attention on {}", streamer));
    }
    if (placement.cpu_holds_tables) {
        clauses.push_back(fmt::format("embeddings on {}", cpu));
    }
    if (placement.ruled_weights != 0) {
        clauses.push_back(fmt::format("{} matrices moved by -ot", placement.ruled_weights));
    }
    if (placement.cpu_expert_layers != 0) {
        clauses.push_back(
            fmt::format("experts of {} layers on {}", placement.cpu_expert_layers, cpu));
    }
    if (!placement.cached_experts.empty()) {
        const CachedExperts &first = placement.cached_experts.front();
        clauses.push_back(fmt::format("{} of those layers cache {} of {} experts on {}",
                                      placement.cached_experts.size(), first.slot_count,
                                      first.expert_count, devices[first.hits.device].id));
    }
    if (placement.with_expert_cache) {
        clauses.emplace_back("experts are cached once that pays");
    }
    const uint32_t batch = placement.graph.limits.max_tokens;
    if (!placement.streaming_parts.empty() && placement.stream_from <= batch) {
        clauses.push_back(fmt::format("batches of {} to {} tokens stream through {}",
                                      placement.stream_from, batch, streamer));
    }
    return fmt::to_string(fmt::join(clauses, "; "));
}

void log_placement_details(const Placement &placement, std::span<const Device> devices) {
    if (!is_verbose() || devices.size() == 1) {
        return;
    }
    for (size_t index = 0; index < devices.size(); ++index) {
        const Device &device = devices[index];
        if (const std::string declined = declined_operations(placement.graph, device);
            !declined.empty()) {
            log_verbose(fmt::format("{} declines {}", device.id, declined));
        }
        if (index < placement.bytes.size()) {
            log_verbose(fmt::format("{} is estimated to take {} MiB", device.id,
                                    placement.bytes[index] >> 20));
        }
    }
    std::string splits = fmt::format("splits between devices: {}", split_count(placement.parts));
    if (!placement.streaming_parts.empty()) {
        splits +=
            fmt::format(", and {} where weights stream", split_count(placement.streaming_parts));
    }
    log_verbose(splits);
}

} // namespace backplane
