// What a physical device says of itself, and what follows from that.
#pragma once

#include <algorithm>
#include <optional>

#include "api.hpp"
#include "settings.hpp"

namespace backplane::vulkan {

// The least page of any host.
constexpr size_t kPageBytes = 4096;

struct Hardware {
    Hardware(VkInstance instance, VkPhysicalDevice physical, const Settings &settings);

    VkPhysicalDevice handle;
    VkPhysicalDeviceProperties properties{};
    VkPhysicalDeviceMemoryProperties memory{};
    std::vector<VkExtensionProperties> extensions;

    // Why the shaders cannot run on it. If there is a reason, what follows is not filled in.
    std::optional<std::string> shortcoming;

    VkPhysicalDeviceVulkan11Properties identity{};
    VkPhysicalDeviceVulkan12Properties driver{};
    std::string pci_address; // empty if unknown
    uint32_t main_heap = 0;  // the largest of the device's own
    uint32_t queue_family = 0;
    uint32_t transfer_family = 0; // one for copies alone, or else queue_family
    uint32_t timestamp_bits = 0;
    bool imports_pages = false; // whether any pages of the host's memory can be a buffer
    Path path = Path::kPortable;

    // Dot products take two signed factors, instead of a signed and an unsigned one.
    bool uses_signed_dot = false;

    uint64_t memory_total() const { return memory.memoryHeaps[main_heap].size; }

    // Returns what all programs leave of the main heap now, or nothing if the driver cannot tell.
    std::optional<uint64_t> free_memory() const;

    // Returns what is left of the memory that the firmware has set aside for an AMD GPU.
    uint64_t free_dedicated_memory() const;

    // The host writes the device's memory directly, so weights need no staging.
    bool shares_memory() const {
        return properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU ||
               properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
    }

    // The most invocations, from 128 to 1,024, that can each have so much shared memory, beside
    // what they have in common.
    uint32_t widest_workgroup(uint32_t shared_bytes, uint32_t common_bytes = 0) const;

    // 256 invocations where the device allows them.
    uint32_t wide_workgroup() const { return std::min(256U, widest_workgroup(32)); }

    bool has(const char *extension) const { return has_extension(extensions, extension); }
};

} // namespace backplane::vulkan
