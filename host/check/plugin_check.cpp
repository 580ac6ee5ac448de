#include "plugin_check.hpp"

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <utility>

#include <fmt/format.h>

#include "child_process.hpp"
#include "elf_file.hpp"
#include "plugin_file.hpp"
#include "registry.hpp"

namespace backplane::check {
namespace {

namespace fs = std::filesystem;

constexpr const char *exports_case = "abi exports";
constexpr const char *loading_case = "lifetime registration";
constexpr const char *reloading_case = "lifetime registration after shutdown";
constexpr const char *leaving_case = "lifetime shutdown and exit";

// A case may take this many times plugins.timeout: the largest are slow on a software device.
constexpr double case_allowance = 15;

// From the worker to its supervisor.
constexpr const char *begins = "begins";   // with a name, a device id and a subject
constexpr const char *ends = "ends";       // with an outcome, a reason and a share of the tolerance
constexpr const char *refuses = "refuses"; // with the plugin's verdict

[[noreturn]] void refuse(const fs::path &file, const std::string &reason) {
    throw std::runtime_error(
        fmt::format("{} offers no device to check: {}", file.string(), reason));
}

CaseResult check_exports(const fs::path &file) {
    std::optional<std::vector<std::string>> exports = read_elf_file(file).exports;
    if (!exports) {
        return {exports_case, Outcome::unsupported, "the file has no table of sections"};
    }
    std::erase(*exports, BP_PLUGIN_ENTRY_SYMBOL);
    if (exports->empty()) {
        return {exports_case};
    }
    return {exports_case, Outcome::failed,
            fmt::format("it exports {} more than its entry point, such as {}; build it with "
                        "backplane_add_plugin(), or link it with a version script",
                        exports->size(), exports->front())};
}

// The side that runs the plugin's code.
struct Worker {
    // Leaves out the first `skipped` cases, which an earlier worker has begun.
    void run(size_t skipped) const {
        const auto is_due = [&] { return skipped == 0 || (--skipped, false); };
        const std::string stem = file.stem().string();

        send({begins, loading_case, "", stem});
        std::optional<Registry> registry = open();
        if (const Verdict verdict = registry->plugins().front()->verdict(); verdict.is_fault()) {
            finish({"", Outcome::failed, verdict.reason});
        } else if (registry->devices().empty()) {
            send({refuses, verdict.text()});
            return;
        } else {
            finish({});
        }

        const std::vector<DeviceCase> cases = device_cases(options);
        for (const Device &device : registry->devices()) {
            for (const DeviceCase &test : cases) {
                if (is_due()) {
                    send({begins, test.name, device.id,
                          device.plugin_name + ": " + device.info.description});
                    finish(test.run(device, options.thread_count));
                }
            }
        }
        if (!registry->devices().empty() && options.selects(reloading_case) && is_due()) {
            send({begins, reloading_case, "", stem});
            const size_t count = registry->devices().size();
            registry.reset();
            registry = open();
            finish(judge_again(*registry, count));
        }
        send({begins, leaving_case, "", stem}); // which only the supervisor sees the end of
    }

    Registry open() const {
        return Registry(settings, {.files = {file}, .linked = {}, .scan_directories = false});
    }

    static CaseResult judge_again(const Registry &registry, size_t former_count) {
        if (registry.devices().size() != former_count) {
            return {"", Outcome::failed,
                    fmt::format("it had {} devices, and now has {}: {}", former_count,
                                registry.devices().size(),
                                registry.plugins().front()->verdict().reason)};
        }
        const std::optional<Verdict> failure = registry.verify(registry.devices().front());
        return failure ? CaseResult{"", Outcome::failed, failure->reason} : CaseResult{};
    }

    void finish(const CaseResult &result) const {
        send({ends, std::to_string(static_cast<int>(result.outcome)), result.reason,
              fmt::to_string(result.error_share)});
    }

    fs::path file;
    Settings settings;
    ConformanceOptions options;
    std::function<void(const Message &)> send;
};

// The side that hears of it.
class Supervisor {
public:
    Supervisor(const Worker &worker, std::function<void(const PluginResult &)> report)
        : worker_(worker), report_(std::move(report)) {}

    void run_here() {
        worker_.send = [this](const Message &message) { hear(message); };
        worker_.run(begun_);
        conclude({});
    }

    // Returns whether cases are left for another child.
    bool run_child() {
        ChildProcess child([this](const Parent &parent) {
            worker_.send = [&](const Message &message) { parent.send(message); };
            worker_.run(begun_);
        });
        current_ = {.subject = worker_.file.stem().string(), .result = {loading_case}};
        Message message;
        while (!(message = child.receive(deadline_in(time_limit()))).empty()) {
            hear(message);
        }

        const Ending &ending = child.finish();
        const bool was_last = is_at(leaving_case);
        const bool can_go_on = !was_last && !is_at(loading_case) && !ending.timed_out;
        if (ending.timed_out) {
            conclude({"", Outcome::failed,
                      fmt::format("it gave no answer in {:g} s, so no later case was run",
                                  time_limit())});
        } else if (was_last && ending.signal == 0 && ending.status.value_or(0) == 0) {
            conclude({});
        } else {
            conclude({"", Outcome::failed, "it " + ending.text()});
        }
        return can_go_on;
    }

private:
    bool is_at(const char *name) const { return current_.result.name == name; }

    double time_limit() const {
        return worker_.settings.seconds("plugins.timeout") *
               (is_at(loading_case) || is_at(leaving_case) ? 1 : case_allowance);
    }

    void hear(const Message &message) {
        if (message.front() == begins) {
            current_ = {message.at(2), message.at(3), {message.at(1)}};
            begun_ += is_at(loading_case) ? 0 : 1;
        } else if (message.front() == ends) {
            conclude({"", static_cast<Outcome>(std::stoi(message.at(1))), message.at(2),
                      std::stod(message.at(3))});
        } else if (message.front() == refuses) {
            refuse(worker_.file, message.at(1));
        }
    }

    // Every child registers the plugin and exits, whatever was asked for. A failure there counts.
    void conclude(CaseResult result) {
        result.name = current_.result.name;
        const bool is_repeated = is_at(loading_case) && begun_ > 0;
        if (result.outcome == Outcome::failed ||
            (worker_.options.selects(result.name) && !is_repeated)) {
            report_({current_.device_id, current_.subject, result});
        }
    }

    Worker worker_;
    std::function<void(const PluginResult &)> report_;
    PluginResult current_;
    size_t begun_ = 0;
};

} // namespace

void check_plugin(const fs::path &file, Settings settings, const ConformanceOptions &options,
                  const std::function<void(const PluginResult &)> &report) {
    if (const auto objection = objection_to(fs::current_path() / file)) {
        refuse(file, objection->text());
    }
    if (options.selects(exports_case)) {
        report({"", file.stem().string(), check_exports(file)});
    }

    const bool may_start_child = settings.boolean("plugins.probe");
    for (const char *assignment : {"plugins.probe=false", "plugins.disable="}) {
        settings.assign(assignment);
    }
    Supervisor supervisor({file, settings, options}, report);
    if (!may_start_child) {
        supervisor.run_here();
        return;
    }
    while (supervisor.run_child()) {
    }
}

} // namespace backplane::check
