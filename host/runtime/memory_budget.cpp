#include "memory_budget.hpp"

#include <algorithm>
#include <set>

#include <fmt/core.h>

#include "backplane/helpers.h"

namespace backplane {
namespace {

// For drivers, the host's own needs, and other programs.
constexpr double usable_memory = 0.95;

// A plugin that does not estimate is taken to hold its weights and caches as they are declared, and
// to need room for the values of a few nodes at a time.
constexpr uint64_t live_values = 4;

uint64_t declared_bytes(const bp_cache_info &cache) {
    const uint64_t rows = cache.kind == BP_CACHE_STATE    ? 1
                          : cache.kind == BP_CACHE_LATENT ? BP_PAGE_TOKENS
                                                          : 2 * BP_PAGE_TOKENS;
    return bp_row_bytes(cache.type, rows * cache.head_count * cache.head_size) * cache.page_count;
}

// One that reports no memory of its own takes the host's, unless it is on another machine.
bp_memory_estimate guess_memory(const Device &device, std::span<const bp_graph> graphs) {
    std::set<uint32_t> weights{BP_NONE};
    std::set<uint32_t> caches{BP_NONE};
    uint64_t bytes = 0;
    uint64_t widest = 0;
    for (const bp_graph &graph : graphs) {
        for (uint32_t i = 0; i < graph.nodes.count; ++i) {
            const bp_node &node = *bp_graph_node(&graph, i);
            for (const uint32_t weight : node.weights) {
                if (weights.insert(weight).second) {
                    bytes += bp_weight_bytes(bp_graph_weight(&graph, weight));
                }
            }
            if (caches.insert(node.cache).second) {
                bytes += declared_bytes(*bp_graph_cache(&graph, node.cache));
            }
            const bp_value *value = bp_graph_value(&graph, node.output);
            widest = std::max(widest, uint64_t{value->width} * bp_max_row_count(value, &graph));
        }
    }
    bytes += live_values * sizeof(float) * widest;
    const bool uses_host = device.info.memory_total == 0 && device.info.kind != BP_KIND_REMOTE;
    return {.device = uses_host ? 0 : bytes, .host = uses_host ? bytes : 0};
}

// They come in the order in which the pipeline compiles them.
std::vector<bp_graph> graphs_on(const Placement &placement, uint32_t device) {
    std::vector<bp_graph> graphs;
    const auto add = [&](const Part &part) {
        if (part.device == device) {
            graphs.push_back(part.view(placement.graph));
        }
    };
    std::ranges::for_each(placement.parts, add);
    std::ranges::for_each(placement.streaming_parts, add);
    for (const CachedExperts &experts : placement.cached_experts) {
        add(experts.hits);
        add(experts.misses);
    }
    return graphs;
}

} // namespace

MemoryBudget::MemoryBudget(const PlacementTask &task) : task_(task) {
    for (const Device &device : task.devices) {
        FreeMemory &free = free_.emplace_back(free_memory(device));
        if (is_capped(static_cast<uint32_t>(free_.size() - 1))) {
            const uint64_t cap = task.options.gpu_memory;
            const uint64_t left = cap - std::min(cap, free.overhead + device.ledger->claimed);
            const bool has_limit = device.info.memory_total != 0;
            free.now = has_limit ? std::min(free.now, left) : left;
            free.unclaimed = has_limit ? std::min(free.unclaimed, left) : left;
        }
    }
}

bool MemoryBudget::is_capped(uint32_t device) const {
    return task_.options.gpu_memory != 0 && device != task_.cpu();
}

// What a model needs may come out of memory that other models were given and have not touched
// yet. A cache that is merely generous may not.
uint64_t MemoryBudget::usable_bytes(const Layout &layout, uint32_t device) const {
    if (task_.devices[device].info.memory_total == 0 && !is_capped(device)) {
        return UINT64_MAX;
    }
    const bool is_generous = layout.spare_pages != 0 || layout.seats != 0 ||
                             (task_.options.context == 0 && layout.context > comfortable_context);
    const FreeMemory &free = free_[device];
    return static_cast<uint64_t>(usable_memory * (is_generous ? free.unclaimed : free.now));
}

std::vector<uint64_t> MemoryBudget::needed_bytes(const Placement &placement, uint32_t end) const {
    std::vector<uint64_t> bytes(task_.devices.size());
    for (uint32_t index = 0; index < end; ++index) {
        const std::vector<bp_graph> graphs = graphs_on(placement, index);
        if (graphs.empty()) {
            continue;
        }
        const Device &device = task_.devices[index];
        const std::optional<bp_memory_estimate> told = estimate_memory(device, graphs);
        const bp_memory_estimate estimate = told ? *told : guess_memory(device, graphs);
        bytes[index] += estimate.device;
        bytes.back() += estimate.host + estimate.host_loading;
        if (device.shares_host_memory()) {
            bytes.back() += estimate.device - std::min(estimate.device, free_[index].dedicated);
        }
    }
    return bytes;
}

std::optional<std::string> MemoryBudget::shortage(const Layout &layout, const Placement &placement,
                                                  uint32_t first, uint32_t end) const {
    const std::vector<uint64_t> needed = needed_bytes(placement, end);
    for (uint32_t index = first; index < end; ++index) {
        if (const uint64_t usable = usable_bytes(layout, index); needed[index] > usable) {
            return fmt::format("{} would need {} MiB for weights, scratch and a context of {} "
                               "tokens, and has {} MiB to give; use a smaller -c{}{}",
                               memory_users(index), needed[index] >> 20, layout.context,
                               usable >> 20, index == task_.cpu() ? " or model" : " or -ngl",
                               is_capped(index) ? ", or a larger --gpu-memory" : "");
        }
    }
    return std::nullopt;
}

// Names a device for a message, and with the CPU those that share its memory.
std::string MemoryBudget::memory_users(uint32_t device) const {
    std::string names = task_.devices[device].id;
    for (const Device &other : task_.devices) {
        if (device == task_.cpu() && other.shares_host_memory()) {
            names += fmt::format(" with {}, which shares its memory,", other.id);
        }
    }
    return names;
}

} // namespace backplane
