// Reports what the operating system tells of this machine, its graphics cards and its drivers.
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
    bool is_accelerator = false;       // by its PCI class, and so no display adapter
};

// /sys and /dev are under `root`. Wakes no card that sleeps.
std::vector<KernelCard> kernel_cards(const std::filesystem::path &root);

// Returns why this user could not open a device node.
std::error_code access_error(const std::filesystem::path &node);

// The texts below change when something changes that the outcome of a probe may depend on.
std::string machine_name_on_network();

// Returns an empty string if the boot cannot be identified.
std::string boot_id();

// Uses the time of the last change of status, which a copy cannot set back.
std::string file_stamp(const std::filesystem::path &path);

// Any variable may steer a driver, but for those that a shell changes as it goes.
std::string environment_text();

// Stamps the places where a newly installed driver or card would show.
std::string search_path_stamps();

} // namespace backplane
