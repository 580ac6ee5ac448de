#include "probe.hpp"

#include <fstream>
#include <random>
#include <stdexcept>
#include <string_view>

#include <fmt/core.h>
#include <fmt/format.h>

#include "child_process.hpp"
#include "file_trust.hpp"
#include "installation.hpp"
#include "log.hpp"
#include "probe_protocol.hpp"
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

namespace protocol = probe_protocol;

struct Report {
    std::string stage;
    std::string exception;
    bool is_done = false;
    ProbeFindings findings;
};

std::vector<std::string> arguments_for(const PluginSource &source, uint32_t wanted_kinds,
                                       std::optional<size_t> device) {
    std::vector<std::string> arguments = {source.path.string(), std::to_string(wanted_kinds)};
    if (device) {
        arguments.push_back(std::to_string(*device));
    }
    return arguments;
}

Report listen_to(ChildProcess &child, const Settings &settings, Deadline deadline) {
    Report report;
    for (Message message; !(message = child.receive(deadline)).empty();) {
        const std::string &kind = message.front();
        const std::string &text = message.back();
        if (kind == protocol::stage) {
            report.stage = text;
        } else if (kind == protocol::setting) {
            const std::optional<Setting> setting = settings.find(text);
            child.send(setting ? Message{protocol::value, setting->text}
                               : Message{protocol::value});
            report.findings.setting_keys.push_back(text);
        } else if (kind == protocol::threw) {
            report.exception = text;
        } else if (kind == protocol::devices) {
            report.findings.sketches.emplace(message.begin() + 1, message.end());
        } else if (kind == protocol::library) {
            report.findings.libraries.push_back(text);
        } else if (kind == protocol::done) {
            report.is_done = true;
        }
    }
    return report;
}

} // namespace

ProbeCache::ProbeCache(const Settings &settings, const std::vector<std::string> &arguments)
    : settings_(settings) {
    const fs::path cache = settings.text("cache_dir");
    if (!cache.empty() && !has_borrowed_rights()) {
        const std::string machine = machine_name_on_network(); // a cluster's nodes share the home
        file_ = cache / "probes" / digest(fmt::format("{} {}", machine, fmt::join(arguments, " ")));
    }
}

// Returns a digest of the system's state and then the findings, one a line. The record is empty if
// the boot cannot be identified.
std::string ProbeCache::record_of(const ProbeFindings &findings) const {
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

std::optional<ProbeFindings> ProbeCache::take() {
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

void ProbeCache::note(const ProbeFindings &findings) {
    record_ = file_.empty() || findings.libraries.empty() ? "" : record_of(findings);
}

void ProbeCache::keep() const {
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

Probe::Probe(const PluginSource &source, const Settings &settings, uint32_t wanted_kinds,
             std::optional<size_t> device)
    : arguments_(arguments_for(source, wanted_kinds, device)), cache_(settings, arguments_) {
    const auto go_without = [&](const std::string &reason) {
        if (!device) {
            log_verbose(fmt::format("{} is loaded directly, with no probe: {}",
                                    source.path.filename().string(), reason));
        }
    };
    if (source.entry) {
        go_without("it is linked in");
    } else if (!settings.boolean("plugins.probe")) {
        go_without("plugins.probe is false");
    } else if (const std::optional<ProbeFindings> findings = cache_.take()) {
        sketches_ = findings->sketches;
        go_without("it passed the last one, and nothing has changed since");
    } else {
        try {
            harm_ = run_helper(source.name(), settings);
        } catch (const std::runtime_error &error) {
            go_without(
                fmt::format("cannot start {}: {}", helper_path("probe").string(), error.what()));
        }
    }
}

std::optional<Verdict> Probe::run_helper(const std::string &name, const Settings &settings) {
    const double seconds = settings.seconds("plugins.timeout");
    ChildProcess child(helper_path("probe"), arguments_);
    const Report report = listen_to(child, settings, deadline_in(seconds));
    const Ending &ending = child.finish();

    if (ending.timed_out) {
        return timeout_verdict(name, report.stage.empty() ? stages::loading : report.stage,
                               seconds);
    }
    if (report.stage.empty()) {
        throw std::runtime_error("it " + ending.text());
    }
    if (!report.exception.empty()) {
        return crash_verdict(name, fmt::format("it {} {}", report.exception, report.stage));
    }
    if (!report.is_done || !ending.crash.empty()) {
        return crash_verdict(name,
                             fmt::format("it {} {}{}", ending.text(), report.stage,
                                         ending.last_words.empty()
                                             ? ""
                                             : ", after printing \"" + ending.last_words + "\""));
    }
    sketches_ = report.findings.sketches;
    cache_.note(report.findings);
    return std::nullopt;
}

} // namespace backplane
