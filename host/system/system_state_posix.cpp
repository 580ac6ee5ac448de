#include "system_state.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <string_view>

#include <fmt/core.h>

#include "words.hpp"

namespace backplane {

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

} // namespace backplane
