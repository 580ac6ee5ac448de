// Cards that the kernel knows and this process may not open. Drivers pass over them in silence.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "device.hpp"

namespace backplane {

struct ClosedCard {
    std::string address; // on its bus
    bool lacks_permission = false;
    std::string reason;
    std::string hint;
};

// Leaves out those that one of `devices` reaches all the same. /sys and /dev are under `root`.
std::vector<ClosedCard> closed_cards(std::span<const Device> devices,
                                     const std::filesystem::path &root = "/");

} // namespace backplane
