#include "probe_memory.hpp"

#include <fstream>
#include <random>
#include <string_view>

#include <fmt/format.h>

#include "file_trust.hpp"
#include "system_state.hpp"
#include "words.hpp"

namespace backplane {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view device_line = "device ";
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

} // namespace

ProbeMemory::ProbeMemory(const Settings &settings, const std::vector<std::string> &arguments)
    : settings_(settings) {
    const fs::path cache = settings.text("cache_dir");
    if (!cache.empty() && !has_borrowed_rights()) {
        const std::string machine = machine_name_on_network(); // a cluster's nodes share the home
        file_ = cache / "probes" / digest(fmt::format("{} {}", machine, fmt::join(arguments, " ")));
    }
}

// A digest of how things stand, then the findings, one a line. Empty if the boot cannot be told.
std::string ProbeMemory::record_of(const ProbeFindings &findings) const {
    const std::string boot = boot_id();
    std::string state = boot + environment_text() + search_path_stamps();
    std::string lines;
    for (const std::string &sketch : findings.sketches.value_or(std::vector<std::string>())) {
        lines.append(device_line).append(sketch).push_back('\n');
    }
    for (const std::string &key : findings.setting_keys) {
        const std::optional<Setting> setting = settings_.find(key);
        state += setting ? "=" + setting->text + "\n" : "\n";
        lines.append(setting_line).append(key).push_back('\n');
    }
    for (const std::string &library : findings.libraries) {
        state += file_stamp(library);
        lines.append(library_line).append(library).push_back('\n');
    }
    return boot.empty() || findings.libraries.empty() ? "" : digest(state + lines) + "\n" + lines;
}

std::optional<ProbeFindings> ProbeMemory::take() {
    std::error_code ignored;
    if (!fs::is_regular_file(file_, ignored)) {
        return std::nullopt;
    }
    const std::string stored = text_of(file_);
    fs::remove(file_, ignored);

    ProbeFindings findings;
    for (const std::string &line : split_list(stored, '\n')) {
        if (line.starts_with(setting_line)) {
            findings.setting_keys.push_back(line.substr(setting_line.size()));
        } else if (line.starts_with(library_line)) {
            findings.libraries.push_back(line.substr(library_line.size()));
        } else if (line.starts_with(device_line)) {
            (findings.sketches ? *findings.sketches : findings.sketches.emplace())
                .push_back(line.substr(device_line.size()));
        }
    }
    record_ = record_of(findings) == stored ? stored : "";
    return record_.empty() ? std::nullopt : std::optional(findings);
}

void ProbeMemory::note(const ProbeFindings &findings) {
    record_ = file_.empty() || findings.libraries.empty() ? "" : record_of(findings);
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
