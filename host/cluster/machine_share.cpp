#include "machine_share.hpp"

#include <algorithm>

#include <fmt/format.h>

namespace backplane::cluster {
namespace {

// Both count: the slices of a card share its address, and some drivers give all cards one UUID.
std::string hardware_name(const Device &device) {
    const bp_device &info = device.info;
    const bool has_uuid = std::ranges::any_of(info.uuid, [](uint8_t byte) { return byte != 0; });
    if (!has_uuid && !info.pci_address) {
        return device.id;
    }
    return fmt::format("{:02x} {}", fmt::join(info.uuid, ""),
                       info.pci_address ? info.pci_address : "");
}

} // namespace

Claims share_out(const Claims &claims) {
    Claims shares;
    for (auto claim = claims.begin(); claim != claims.end(); ++claim) {
        const auto rivals = std::ranges::count(claims, *claim);
        const auto place = std::count(claims.begin(), claim, *claim);
        const auto size = std::ssize(*claim);
        const auto first = place * size / rivals;
        const auto end = std::clamp((place + 1) * size / rivals, std::min(first + 1, size), size);
        shares.emplace_back(claim->begin() + first, claim->begin() + end);
    }
    return shares;
}

std::vector<std::string> hardware_names(const std::vector<Device> &devices) {
    std::vector<std::string> names;
    std::transform(devices.begin(), devices.end() - 1, std::back_inserter(names), hardware_name);
    return names;
}

std::vector<Device> own_devices(const std::vector<Device> &devices, const Claims &claims,
                                size_t own) {
    const Claims shares = share_out(claims);
    std::vector<Device> kept;
    for (Device device : devices) {
        const auto uses_it = [&](const std::vector<std::string> &share) {
            return device.is_cpu() || std::ranges::count(share, hardware_name(device)) != 0;
        };
        if (uses_it(shares[own])) {
            device.info.memory_free /= std::ranges::count_if(shares, uses_it);
            kept.push_back(std::move(device));
        }
    }
    return kept;
}

} // namespace backplane::cluster
