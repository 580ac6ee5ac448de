// What the driver knows about a card. None of it needs a context.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "driver.hpp"

namespace backplane::cuda {

using Facts = std::vector<std::pair<const char *, std::string>>;

class DeviceQuery {
public:
    DeviceQuery(const Driver &driver, int ordinal);

    CUdevice device() const { return device_; }

    std::string name() const;
    std::string compute_capability() const;
    std::string pci_address() const; // empty if it has none
    std::array<uint8_t, 16> uuid() const;
    bool is_integrated() const;

    // For people to read. What the driver will not tell is left out.
    Facts facts() const;

private:
    std::optional<int64_t> attribute(CUdevice_attribute which) const;
    std::string extents(CUdevice_attribute x, CUdevice_attribute y, CUdevice_attribute z) const;

    const Driver &driver_;
    CUdevice device_ = 0;
};

// "580.65.06 (CUDA 13.0)", or only the latter where the library's name has no release in it.
std::string driver_version_text(const Driver &driver);

} // namespace backplane::cuda
