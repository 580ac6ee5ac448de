#include "device.hpp"

#include <algorithm>
#include <cstdint>

#include "backplane/helpers.h"
#include "words.hpp"

namespace backplane {
namespace {

bool has_uuid(const bp_device &device) {
    return std::ranges::any_of(device.uuid, [](uint8_t byte) { return byte != 0; });
}

bool have_one_driver(const bp_device &a, const bp_device &b) {
    const auto driver = [](const bp_device &device) {
        return std::pair<std::string_view, std::string_view>(
            device.family, device.driver_version ? device.driver_version : "");
    };
    return driver(a) == driver(b);
}

using Order = std::vector<Device *>;

void join_routes(const Order &order) {
    for (auto device = order.begin(); device != order.end(); ++device) {
        const auto better = std::find_if(order.begin(), device, [&](const Device *other) {
            return is_same_hardware(other->info, (*device)->info);
        });
        if (better != device) {
            (*device)->same_as = (*better)->same_as.empty() ? (*better)->id : (*better)->same_as;
        }
    }
}

// Returns whether there was any.
bool mark_as_default(const Order &order, uint32_t kinds, size_t max_count) {
    size_t marked = 0;
    for (Device *device : order) {
        if ((device->info.kind & kinds) && device->same_as.empty() && !device->is_hidden &&
            marked < max_count) {
            device->is_default = true;
            ++marked;
        }
    }
    return marked > 0;
}

} // namespace

std::string_view kind_name(uint32_t kind) {
    switch (kind) {
    case BP_KIND_CPU:
        return "cpu";
    case BP_KIND_GPU:
        return "gpu";
    case BP_KIND_INTEGRATED:
        return "integrated";
    case BP_KIND_SOFTWARE:
        return "software";
    case BP_KIND_ACCELERATOR:
        return "accelerator";
    case BP_KIND_REMOTE:
        return "remote";
    default:
        return "unknown";
    }
}

std::vector<bp_property> properties_of(const Device &device) {
    std::vector<bp_property> properties = {{"driver_version", device.info.driver_version},
                                           {"pci_address", device.info.pci_address}};
    for (uint32_t i = 0; i < device.info.properties.count; ++i) {
        properties.push_back(
            *static_cast<const bp_property *>(bp_element(&device.info.properties, i)));
    }
    std::erase_if(properties, [](const bp_property &entry) { return !entry.key || !entry.value; });
    return properties;
}

std::string property_of(const Device &device, std::string_view key) {
    const std::vector<bp_property> properties = properties_of(device);
    const auto found = std::ranges::find(properties, key, &bp_property::key);
    return found == properties.end() ? "" : found->value;
}

std::string pci_address(const bp_device &device) {
    return lower_case(device.pci_address ? device.pci_address : "");
}

bool is_same_hardware(const bp_device &a, const bp_device &b) {
    if (a.kind == BP_KIND_CPU && b.kind == BP_KIND_CPU) {
        return true;
    }
    const bool have_uuids = has_uuid(a) && has_uuid(b);
    const bool have_addresses = !pci_address(a).empty() && !pci_address(b).empty();
    const bool same_uuid = have_uuids && std::ranges::equal(a.uuid, b.uuid);
    const bool same_address = have_addresses && pci_address(a) == pci_address(b);

    // Two drivers may name one card differently, but what one driver tells apart is apart: slices
    // of a card share its address, and some drivers give all cards of a model the same UUID.
    if (have_uuids && have_addresses && have_one_driver(a, b)) {
        return same_uuid && same_address;
    }
    return same_uuid || same_address;
}

void rank_devices(std::vector<Device> &devices) {
    Order order;
    for (Device &device : devices) {
        device.same_as.clear();
        device.is_default = false;
        order.push_back(&device);
    }
    std::ranges::stable_sort(order, {}, [](const Device *device) {
        return std::pair(device->preference, -int64_t{device->info.rank});
    });

    join_routes(order);
    if (!mark_as_default(order, BP_KIND_GPU | BP_KIND_ACCELERATOR, order.size()) &&
        !mark_as_default(order, BP_KIND_INTEGRATED, 1)) {
        mark_as_default(order, BP_KIND_CPU, 1);
    }
}

} // namespace backplane
