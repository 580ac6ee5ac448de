// GPUs that the machine has and no device stands for, each with what to install or fix.
#pragma once

#include <string>
#include <vector>

#include "registry.hpp"

namespace backplane {

struct UnusedCard {
    std::string address;
    std::string description;   // "NVIDIA GPU 10de:2330"
    std::string kernel_driver; // empty if none is bound
    std::string reason;
    std::string hint;
    bool is_deliberate = false; // someone seems to have kept it from us on purpose

    std::string text() const;
};

// Reads /sys and /dev, under BACKPLANE_SYSROOT if that is set.
std::vector<UnusedCard> unused_cards(const Registry &registry);

} // namespace backplane
