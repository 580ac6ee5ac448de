#include "system_state.hpp"

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <map>
#include <string_view>

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include "words.hpp"

namespace backplane {
namespace {

namespace fs = std::filesystem;

constexpr uint32_t display_class = 0x03;
constexpr uint32_t accelerator_class = 0x12;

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

std::string machine_name_on_network() {
    char name[256] = {};
    gethostname(name, sizeof name - 1);
    return name;
}

std::string boot_id() {
    std::string id;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
    return id;
}

std::string file_stamp(const std::filesystem::path &path) {
    struct stat status{};
    stat(path.c_str(), &status);
    return fmt::format("{} {} {} {} {}\n", status.st_dev, status.st_ino, status.st_size,
                       status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

std::string environment_text() {
    std::string text;
    for (char **variable = environ; *variable; ++variable) {
        const std::string_view entry = *variable;
        const std::string_view name = entry.substr(0, entry.find('='));
        if (name != "_" && name != "PWD" && name != "OLDPWD" && name != "SHLVL") {
            text.append(entry).push_back('\n');
        }
    }
    return text;
}

std::string search_path_stamps() {
    std::string text = file_stamp("/etc/ld.so.cache") + file_stamp("/dev/dri");
    const char *path = std::getenv("LD_LIBRARY_PATH");
    for (const std::string &directory : split_list(path ? path : "", ':')) {
        text += file_stamp(directory);
    }
    return text;
}

std::vector<KernelCard> kernel_cards(const fs::path &root) {
    std::map<std::string, KernelCard> by_address;
    std::error_code ignored;
    for (const fs::path &entry : fs::directory_iterator(root / "sys/bus/pci/devices", ignored)) {
        const uint32_t kind = number_in(entry / "class") >> 16;
        if (kind == display_class || kind == accelerator_class) {
            const std::string address = entry.filename().string();
            by_address[address] = card_at(address, entry);
            by_address[address].is_accelerator = kind == accelerator_class;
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
