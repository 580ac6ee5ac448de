// Describes a device that a plugin offers, with the name and the place that the registry gave it.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "backplane/plugin.h"

namespace backplane {

// Records what the live models of one registry have taken of a device; see device_memory.hpp.
struct MemoryLedger {
    std::atomic<uint64_t> claimed = 0;
    std::atomic<uint64_t> free_when_idle = 0; // as last measured without claims; 0 if it never was
};

// May be copied freely, and is valid as long as its Registry.
struct Device {
    std::string id;          // "cuda0"
    std::string plugin_name; // "cuda"

    // Both have the size of our own header: what an older plugin lacks is zero.
    const bp_plugin *plugin = nullptr;
    bp_device info{};

    const bp_device *handle = nullptr; // the plugin's own struct, to hand back to it

    std::string same_as; // the id that stands for this piece of hardware, if it is another's
    bool is_default = false;
    bool is_named = false;   // the user chose it, so it gets nodes even where that does not pay
    bool is_hidden = false;  // the user keeps it from programs, so it is used only when named
    uint32_t preference = 0; // its place in the setting devices.order

    // All copies of the device share it.
    std::shared_ptr<MemoryLedger> ledger = std::make_shared<MemoryLedger>();

    bool is_cpu() const { return info.kind == BP_KIND_CPU; }
    bool is_gpu() const { return info.kind == BP_KIND_GPU || info.kind == BP_KIND_INTEGRATED; }

    bool shares_host_memory() const {
        return info.kind == BP_KIND_INTEGRATED || info.kind == BP_KIND_SOFTWARE;
    }

    // Returns null if the plugin lacks the extension.
    template <typename Table>
    const Table *extension(const char *name) const {
        return static_cast<const Table *>(plugin->extension ? plugin->extension(name) : nullptr);
    }

    bool supports(const bp_graph &graph, const bp_node &node) const {
        return (node.op != BP_OP_SAMPLE || plugin->sample) &&
               plugin->supports(handle, &graph, &node);
    }
};

constexpr uint32_t all_device_kinds = UINT32_MAX;

// Returns a word such as "cpu", "gpu" or "integrated".
std::string_view kind_name(uint32_t kind);

// Returns the device's driver version and PCI address, and then the plugin's own properties.
std::vector<bp_property> properties_of(const Device &device);

// Returns an empty string if the device has no such property.
std::string property_of(const Device &device, std::string_view key);

// Returns the address in lower case, or an empty string if the driver does not tell it.
std::string pci_address(const bp_device &device);

bool is_same_hardware(const bp_device &a, const bp_device &b);

// Fills in `same_as` and `is_default` anew, by preference and then by rank.
void rank_devices(std::vector<Device> &devices);

} // namespace backplane
