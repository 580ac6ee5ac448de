#include "pci_names.hpp"

#include <fstream>

#include <fmt/core.h>

namespace backplane {

// A vendor's line is its id and its name. Those of its products follow, each after one tab.
PciNames find_pci_names(const KernelCard &card, const std::filesystem::path &root) {
    std::ifstream database;
    for (const char *place : {"usr/share/misc/pci.ids", "usr/share/hwdata/pci.ids"}) {
        if (!database.is_open()) {
            database.open(root / place);
        }
    }
    const std::string vendor = fmt::format("{:04x}  ", card.vendor_id);
    const std::string product = fmt::format("\t{:04x}  ", card.device_id);
    PciNames names;
    for (std::string line; std::getline(database, line);) {
        if (names.vendor.empty()) {
            names.vendor = line.starts_with(vendor) ? line.substr(vendor.size()) : "";
        } else if (line.starts_with(product)) {
            names.product = line.substr(product.size());
            break;
        } else if (!line.empty() && line[0] != '\t' && line[0] != '#') {
            break;
        }
    }
    return names;
}

} // namespace backplane
