#include "device_sketch.hpp"

#include <algorithm>
#include <iomanip>
#include <sstream>

#include <fmt/format.h>

namespace backplane {

// A sketch has the kind, the rank, the bytes of the UUID, and then five texts in quotes.
std::vector<std::string> sketches_of(const std::vector<Device> &devices) {
    std::vector<std::string> sketches;
    for (const Device &device : devices) {
        std::ostringstream line;
        line << fmt::format("{} {} {}", device.info.kind, device.info.rank,
                            fmt::join(device.info.uuid, " "));
        for (const std::string &text :
             {device.plugin_name, std::string(device.info.family),
              property_of(device, "driver_version"), property_of(device, "pci_address"),
              property_of(device, "vendor_id")}) {
            line << ' ' << std::quoted(text);
        }
        std::ranges::replace(sketches.emplace_back(line.str()), '\n', ' ');
    }
    return sketches;
}

SketchedDevices::SketchedDevices(const std::vector<std::string> &sketches) {
    for (const std::string &sketch : sketches) {
        std::istringstream line(sketch);
        line.imbue(std::locale::classic());
        const auto next_text = [&] {
            line >> std::quoted(texts_.emplace_back());
            return texts_.back().c_str();
        };
        Device device;
        line >> device.info.kind >> device.info.rank;
        for (uint8_t &byte : device.info.uuid) {
            uint32_t number = 0;
            line >> number;
            byte = static_cast<uint8_t>(number);
        }
        device.plugin_name = next_text();
        device.info.family = next_text();
        device.info.driver_version = next_text();
        device.info.pci_address = next_text();
        device.info.properties = {&vendors_.emplace_back(bp_property{"vendor_id", next_text()}), 1,
                                  sizeof(bp_property)};
        if (line) {
            devices_.push_back(std::move(device));
        }
    }
}

} // namespace backplane
