#include "plugin_check.hpp"

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <utility>

#include <fmt/format.h>

#include "library_file.hpp"
#include "plugin_defects.hpp"
#include "worker.hpp"

namespace backplane::check {
namespace {

namespace fs = std::filesystem;

constexpr const char *exports_case = "abi exports";

// A case may take this many times plugins.timeout: the largest are slow on a software device.
constexpr double case_allowance = 15;

[[noreturn]] void refuse(const fs::path &file, const std::string &reason) {
    throw std::runtime_error(
        fmt::format("{} offers no device to check: {}", file.string(), reason));
}

CaseResult check_exports(const fs::path &file) {
    std::optional<std::vector<std::string>> exports = read_library_file(file).exports;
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

// Hears what a worker does, and reports it.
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
        ChildProcess child = start_worker(worker_, begun_);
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
        } else if (was_last && ending.crash.empty() && ending.status.value_or(0) == 0) {
            conclude({});
        } else {
            conclude({"", Outcome::failed, "it " + ending.text()});
        }
        return can_go_on;
    }

    // Returns whether the plugin was registered and shut down without a failure.
    bool has_ended_well() const { return is_at(leaving_case) && !has_failed_outside_; }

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
        has_failed_outside_ |=
            result.outcome == Outcome::failed && (is_at(loading_case) || is_at(leaving_case));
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
    bool has_failed_outside_ = false; // of the cases, in which a failure would come again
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
    const auto supervise = [&](const ConformanceOptions &chosen) {
        Supervisor supervisor({file, settings, chosen}, report);
        if (!may_start_child) {
            supervisor.run_here();
        }
        while (may_start_child && supervisor.run_child()) {
        }
        return supervisor.has_ended_well();
    };

    // A new process has yet to run the plugin's constructors, and whatever it does only once.
    if (supervise(options) && options.name.empty() && options.selects(silence_case)) {
        supervise({.thread_count = options.thread_count, .name = silence_case});
    }
}

} // namespace backplane::check
