#include "closed_cards.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include <fmt/core.h>

#include "words.hpp"

namespace backplane {
namespace {

namespace fs = std::filesystem;

bool is_reached(const std::string &address, std::span<const Device> devices) {
    return std::ranges::any_of(devices, [&](const Device &device) {
        return device.info.pci_address && lower_case(device.info.pci_address) == address;
    });
}

ClosedCard diagnose(const std::string &address, const fs::path &node, int error) {
    if (error == EACCES) {
        return {address, true, fmt::format("this user may not open {}", node.string()),
                "join the group that owns it, usually `render`, and log in again"};
    }
    return {address, false,
            fmt::format("{} cannot be opened ({})", node.string(),
                        std::generic_category().message(error)),
            "to use the card in a container or sandbox, pass that file in"};
}

} // namespace

std::vector<ClosedCard> closed_cards(std::span<const Device> devices, const fs::path &root) {
    std::vector<ClosedCard> cards;
    std::error_code ignored;
    for (const auto &found : fs::directory_iterator(root / "sys/class/drm", ignored)) {
        const fs::path &entry = found.path();
        if (!entry.filename().string().starts_with("renderD")) {
            continue;
        }
        const std::string address = fs::read_symlink(entry / "device", ignored).filename();
        const fs::path node = root / "dev/dri" / entry.filename();

        // Opening the node would wake a card that sleeps.
        if (!is_reached(address, devices) && access(node.c_str(), R_OK | W_OK) != 0) {
            cards.push_back(diagnose(address, node, errno));
        }
    }
    std::ranges::sort(cards, {}, &ClosedCard::address);
    return cards;
}

} // namespace backplane
