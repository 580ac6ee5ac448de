// A phase can round its results for the product after it, which saves a dispatch and a barrier.
//
// If that product has an RMS norm, the phase applies the gain and notes the sum of squares. What
// remains is one factor for each token, which the product applies to its own sums.
#pragma once

#include <optional>
#include <vector>

#include "waves.hpp"

namespace backplane::vulkan {

// Beyond, a dispatch is little beside the product, and tiles need another form.
constexpr uint32_t kMostHandedTokens = 32;

struct Handover {
    uint32_t value = BP_NONE;
    uint32_t gain = BP_NONE; // a weight
    float epsilon = 0;
    size_t offset = 0; // of the operand, from Plan::handover_offset
};

struct Handovers {
    Handovers(const bp_graph &graph, const std::vector<plugin::Phase> &phases, const Waves &waves);

    // By phase.
    std::vector<std::optional<Handover>> received;
    std::vector<std::optional<Handover>> given;
    size_t bytes = 0;
};

} // namespace backplane::vulkan
