// A barrier takes longer than a small dispatch. So neighbouring phases that need nothing from each
// other, such as the norms of queries and keys, form a wave with one barrier after it.
#pragma once

#include <vector>

#include "backplane/fusion.hpp"

namespace backplane::vulkan {

struct Waves {
    explicit Waves(const std::vector<plugin::Phase> &phases);

    bool ends_wave(size_t phase) const {
        return phase + 1 == of_phase.size() || of_phase[phase + 1] != of_phase[phase];
    }

    // Each wave as one phase with all its reads and writes, so that none of those share memory.
    std::vector<plugin::Phase> joined;
    std::vector<size_t> of_phase;
};

} // namespace backplane::vulkan
