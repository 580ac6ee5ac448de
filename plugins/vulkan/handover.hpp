// A phase can round its results for the products that read them, which saves each a dispatch and a
// barrier. That operand lies behind the value's floats.
//
// If a product has an RMS norm, the phase applies the gain and notes the sum of squares. What
// remains is one factor for each token, which the product applies to its own sums.
#pragma once

#include <optional>
#include <vector>

#include "backplane/fusion.hpp"
#include "settings.hpp"

namespace backplane::vulkan {

// Beyond, a dispatch is little beside the product, and tiles need another form.
constexpr uint32_t kMostHandedTokens = 32;

struct Handover {
    uint32_t value = BP_NONE;
    uint32_t gain = BP_NONE; // a weight
    uint32_t most_tokens = 0;
    uint64_t offset = 0; // of the operand, from the value's floats
    uint64_t bytes = 0;
};

class Handovers {
public:
    Handovers(const bp_graph &graph, const std::vector<plugin::Phase> &phases, Path path);

    const std::optional<Handover> &of_value(uint32_t value) const { return by_value_[value]; }
    std::optional<Handover> received(size_t phase) const {
        return received_[phase] != BP_NONE ? by_value_[received_[phase]] : std::nullopt;
    }

private:
    std::vector<std::optional<Handover>> by_value_;
    std::vector<uint32_t> received_; // the value, by phase
};

} // namespace backplane::vulkan
