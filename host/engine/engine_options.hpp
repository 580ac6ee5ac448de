#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace backplane {

struct EngineOptions {
    uint32_t context = 0;   // tokens of one sequence; 0 for the model's, cut to what memory allows
    uint32_t batch = 0;     // tokens of one step; 0 for what suits the first device
    uint32_t sequences = 1; // held at once
    uint32_t predictions = 1; // of one step; never fewer than `sequences`
    uint32_t candidates = 1;  // of each prediction, up to BP_MAX_TOP_K
    uint32_t threads = 0;     // 0 lets each plugin choose

    // How many of the last layers leave the CPU, with the output head as one. By default, all that
    // fit.
    std::optional<uint32_t> gpu_layers;

    // How many of the first layers keep their experts on the CPU. By default, as few as memory
    // allows.
    std::optional<uint32_t> cpu_expert_layers;

    // Each device's share of those layers. By default, its share of the free memory.
    std::vector<double> split;

    // From this many tokens in a step, a GPU that can do so also takes the products of the layers
    // left to the CPU, and streams their weights. 0 for where that should start to pay.
    uint32_t stream_from = 0;
};

} // namespace backplane
