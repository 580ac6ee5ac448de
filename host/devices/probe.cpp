#include "probe.hpp"

#include <stdexcept>

#include <fmt/core.h>

#include "child_process.hpp"
#include "installation.hpp"
#include "log.hpp"
#include "probe_protocol.hpp"

namespace backplane {
namespace {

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

Probe::Probe(const PluginSource &source, const Settings &settings, uint32_t wanted_kinds,
             std::optional<size_t> device)
    : arguments_(arguments_for(source, wanted_kinds, device)), memory_(settings, arguments_) {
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
    } else if (const std::optional<ProbeFindings> findings = memory_.take()) {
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
    memory_.note(report.findings);
    return std::nullopt;
}

} // namespace backplane
