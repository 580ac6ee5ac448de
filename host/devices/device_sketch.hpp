// A sketch is a line of text with what decides a device's rank. A probe's child reports it, so that
// the host can tell what a plugin is good for before it starts its driver.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "device.hpp"

namespace backplane {

std::vector<std::string> sketches_of(const std::vector<Device> &devices);

// Devices that can be ranked, but not used. They are valid as long as this object.
class SketchedDevices {
public:
    // Lines that are no sketch are left out.
    explicit SketchedDevices(const std::vector<std::string> &sketches);
    SketchedDevices(const SketchedDevices &) = delete;
    SketchedDevices &operator=(const SketchedDevices &) = delete;

    const std::vector<Device> &devices() const { return devices_; }

private:
    std::deque<std::string> texts_;
    std::deque<bp_property> vendors_;
    std::vector<Device> devices_;
};

} // namespace backplane
