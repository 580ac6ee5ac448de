// The graphics cards that the kernel knows, whether any driver of ours reaches them or not.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <system_error>
#include <vector>

namespace backplane {

struct KernelCard {
    std::string address; // on its bus, which is not PCI for some built-in ones
    uint32_t vendor_id = 0;
    uint32_t device_id = 0;
    std::string kernel_driver;         // empty if none is bound
    std::filesystem::path render_node; // empty if it has none
};

// /sys and /dev are under `root`. Wakes no card that sleeps.
std::vector<KernelCard> kernel_cards(const std::filesystem::path &root);

// Why this user could not open a device node.
std::error_code access_error(const std::filesystem::path &node);

} // namespace backplane
