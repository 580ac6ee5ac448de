#include "hidden_cards.hpp"

#include <algorithm>
#include <cstdlib>

#include <fmt/format.h>

#include "words.hpp"

namespace backplane {
namespace {

bool is_cuda(const Device &device) {
    return std::string_view(device.info.family) == "cuda";
}

bool is_nvidia(const Device &device) {
    const std::string vendor = property_of(device, "vendor_id");
    return vendor.empty() ? is_cuda(device) : vendor == "0x10de";
}

std::string pci_address(const Device &device) {
    return lower_case(device.info.pci_address ? device.info.pci_address : "");
}

// The number that CUDA gives a card, as long as the machine's cards are equally fast.
size_t place_on_the_bus(const Device &card, std::span<const Device> all) {
    return std::ranges::count_if(all, [&](const Device &other) {
        return other.same_as.empty() && is_nvidia(other) &&
               std::pair(pci_address(other), other.id) < std::pair(pci_address(card), card.id);
    });
}

// An entry is a card's number or the start of its UUID. As for CUDA, any other ends the list.
std::vector<std::string> entries_of(std::string_view list) {
    std::vector<std::string> entries;
    for (std::string entry : split_list(lower_case(list), ',')) {
        std::erase(entry, ' ');
        if (entry.starts_with("gpu-") || entry.starts_with("mig-")) {
            std::erase(entry, '-');
        } else if (entry.find_first_not_of("0123456789") != std::string::npos) {
            break;
        }
        entries.push_back(entry);
    }
    return entries;
}

} // namespace

bool is_hidden(const Device &device, std::span<const Device> all) {
    const char *list = std::getenv(hiding_variable);
    const Device &card =
        device.same_as.empty() ? device : *std::ranges::find(all, device.same_as, &Device::id);
    if (!list || is_cuda(card) || !is_nvidia(card)) {
        return false;
    }

    // Where CUDA has found a card for every entry, nothing is left to work out.
    const std::vector<std::string> entries = entries_of(list);
    if (std::ranges::count_if(all, is_cuda) >= std::ssize(entries)) {
        return true;
    }
    const std::string number = std::to_string(place_on_the_bus(card, all));
    const std::string uuid = fmt::format("gpu{:02x}", fmt::join(card.info.uuid, ""));
    return std::ranges::none_of(entries, [&](const std::string &entry) {
        return entry == number || (entry.starts_with("gpu") && uuid.starts_with(entry));
    });
}

} // namespace backplane
