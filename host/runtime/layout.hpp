// The few numbers that placement searches for, and from which all else of a Placement follows.
#pragma once

#include <span>

#include "engine_options.hpp"
#include "model_graph.hpp"

namespace backplane {

// A default context shrinks to this before any layer leaves a GPU, and before weights are left in
// their file.
constexpr uint32_t comfortable_context = 8192;

// Says which of the CPU's weights stay in their mapped file.
enum class InPlace { none, experts, all };

struct Layout {
    uint32_t context = 0;
    uint32_t batch = 0; // 0 for what suits the devices that get layers
    uint32_t gpu_layers = 0;
    uint32_t cpu_experts = 0;  // layers
    uint32_t expert_slots = 0; // that each of those layers has on its GPU
    bool cpu_tables = false;   // whether the CPU looks up the embeddings of a GPU's layers
    bool streams = false;
    bool gpu_caches = false; // whether the GPU that streams holds the caches of the CPU's layers
    InPlace in_place = InPlace::none;
    uint32_t spare_pages = 0; // of a shared cache, beyond one context
    uint32_t seats = 0;
};

// What is to be placed, and where. The last device is the CPU.
struct PlacementTask {
    const ModelGraph &model;
    std::span<const Device> devices;
    const EngineOptions &options;

    uint32_t cpu() const { return static_cast<uint32_t>(devices.size() - 1); }
};

} // namespace backplane
