// Looks a card's name up in the system's copy of the PCI ID Repository.
#pragma once

#include <filesystem>
#include <string>

#include "system_state.hpp"

namespace backplane {

// Either is empty if the database lacks it, or the system has none.
struct PciNames {
    std::string vendor;
    std::string product;
};

// The database is under `root`.
PciNames find_pci_names(const KernelCard &card, const std::filesystem::path &root);

} // namespace backplane
