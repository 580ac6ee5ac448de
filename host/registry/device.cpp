#include "device.hpp"

#include <algorithm>

#include "words.hpp"

namespace backplane {
namespace {

bool has_uuid(const bp_device &device) {
    return std::ranges::any_of(device.uuid, [](uint8_t byte) { return byte != 0; });
}

std::string pci_address(const bp_device &device) {
    return lower_case(device.pci_address ? device.pci_address : "");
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

bool is_same_hardware(const bp_device &a, const bp_device &b) {
    return (a.kind == BP_KIND_CPU && b.kind == BP_KIND_CPU) ||
           (has_uuid(a) && std::ranges::equal(a.uuid, b.uuid)) ||
           (!pci_address(a).empty() && pci_address(a) == pci_address(b));
}

} // namespace backplane
