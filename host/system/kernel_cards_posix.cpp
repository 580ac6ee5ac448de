#include "kernel_cards.hpp"

#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <map>

namespace backplane {
namespace {

namespace fs = std::filesystem;

constexpr uint32_t display_class = 0x03;

uint32_t number_in(const fs::path &file) {
    uint32_t number = 0;
    std::ifstream(file) >> std::hex >> number;
    return number;
}

std::string link_name(const fs::path &link) {
    std::error_code ignored;
    return fs::read_symlink(link, ignored).filename().string();
}

KernelCard card_at(const std::string &address, const fs::path &folder) {
    return {address, number_in(folder / "vendor"), number_in(folder / "device"),
            link_name(folder / "driver")};
}

} // namespace

std::vector<KernelCard> kernel_cards(const fs::path &root) {
    std::map<std::string, KernelCard> by_address;
    std::error_code ignored;
    for (const fs::path &entry : fs::directory_iterator(root / "sys/bus/pci/devices", ignored)) {
        if (number_in(entry / "class") >> 16 == display_class) {
            const std::string address = entry.filename().string();
            by_address[address] = card_at(address, entry);
        }
    }
    for (const fs::path &entry : fs::directory_iterator(root / "sys/class/drm", ignored)) {
        if (entry.filename().string().starts_with("renderD")) {
            const std::string address = link_name(entry / "device");
            const auto card = by_address.try_emplace(address, card_at(address, entry / "device"));
            card.first->second.render_node = root / "dev/dri" / entry.filename();
        }
    }

    std::vector<KernelCard> cards;
    for (const auto &[address, card] : by_address) {
        cards.push_back(card);
    }
    return cards;
}

std::error_code access_error(const fs::path &node) {
    return {access(node.c_str(), R_OK | W_OK) == 0 ? 0 : errno, std::generic_category()};
}

} // namespace backplane
