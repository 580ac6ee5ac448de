// What the operating system tells of this machine, its graphics cards and its drivers.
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

// The texts below change when something changes that the outcome of a probe may depend on.
std::string machine_name_on_network();

// Empty if the boot cannot be told.
std::string boot_id();

// By the time of the last change, which unlike that of the last write is not set back by a copy.
std::string file_stamp(const std::filesystem::path &path);

// Any variable may steer a driver, but for those that a shell changes as it goes.
std::string environment_text();

// Of the places where a driver or a card that is newly installed shows.
std::string search_path_stamps();

} // namespace backplane
