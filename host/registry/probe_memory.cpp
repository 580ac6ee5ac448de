#include "probe_memory.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <random>
#include <string_view>

#include <fmt/format.h>

#include "file_trust.hpp"
#include "words.hpp"

namespace backplane {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view setting_line = "setting ";
constexpr std::string_view library_line = "library ";

std::string text_of(const fs::path &path) {
    std::string text;
    std::ifstream file(path);
    std::getline(file, text, '\0');
    return text;
}

std::string digest(const std::string &text) {
    return fmt::format("{:016x}", std::hash<std::string>()(text));
}

// The time of the last change, unlike that of the last write, cannot be set back.
std::string stamp(const std::string &path) {
    struct stat status{};
    stat(path.c_str(), &status);
    return fmt::format("{} {} {} {} {}\n", status.st_dev, status.st_ino, status.st_size,
                       status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

// Any variable may steer a driver, but for those that a shell changes as it goes.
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

// A driver that is newly installed shows in the loader's cache, or on its path.
std::string search_path_stamps() {
    std::string text = stamp("/etc/ld.so.cache");
    const char *path = std::getenv("LD_LIBRARY_PATH");
    for (const std::string &directory : split_list(path ? path : "", ':')) {
        text += stamp(directory);
    }
    return text;
}

} // namespace

ProbeMemory::ProbeMemory(const Settings &settings, const std::vector<std::string> &arguments)
    : settings_(settings) {
    const fs::path cache = settings.text("cache_dir");
    if (!cache.empty() && !has_borrowed_rights()) {
        char machine[256] = {}; // a cluster's nodes share the home
        gethostname(machine, sizeof machine - 1);
        file_ = cache / "probes" / digest(fmt::format("{} {}", machine, fmt::join(arguments, " ")));
    }
}

// A digest of how things stand, then the grounds, one a line. Empty if the boot cannot be told.
std::string ProbeMemory::record_of(const ProbeGrounds &grounds) const {
    const std::string boot = text_of("/proc/sys/kernel/random/boot_id");
    std::string state = boot + environment_text() + search_path_stamps();
    std::string lines;
    for (const std::string &key : grounds.setting_keys) {
        const std::optional<Setting> setting = settings_.find(key);
        state += setting ? "=" + setting->text + "\n" : "\n";
        lines.append(setting_line).append(key).push_back('\n');
    }
    for (const std::string &library : grounds.libraries) {
        state += stamp(library);
        lines.append(library_line).append(library).push_back('\n');
    }
    return boot.empty() || grounds.libraries.empty() ? "" : digest(state + lines) + "\n" + lines;
}

bool ProbeMemory::take() {
    std::error_code ignored;
    if (!fs::is_regular_file(file_, ignored)) {
        return false;
    }
    const std::string stored = text_of(file_);
    fs::remove(file_, ignored);

    ProbeGrounds grounds;
    for (const std::string &line : split_list(stored, '\n')) {
        if (line.starts_with(setting_line)) {
            grounds.setting_keys.push_back(line.substr(setting_line.size()));
        } else if (line.starts_with(library_line)) {
            grounds.libraries.push_back(line.substr(library_line.size()));
        }
    }
    record_ = record_of(grounds) == stored ? stored : "";
    return !record_.empty();
}

void ProbeMemory::note(const ProbeGrounds &grounds) {
    record_ = file_.empty() || grounds.libraries.empty() ? "" : record_of(grounds);
}

void ProbeMemory::keep() const {
    if (record_.empty()) {
        return;
    }
    std::error_code ignored;
    fs::create_directories(file_.parent_path(), ignored);
    const fs::path temporary = fmt::format("{}.{}", file_.string(), std::random_device()());
    if (std::ofstream(temporary) << record_ << std::flush) {
        fs::rename(temporary, file_, ignored);
    }
    fs::remove(temporary, ignored);
}

} // namespace backplane
