#include <algorithm>
#include <cstdio>
#include <map>
#include <utility>

#include <fmt/core.h>

#include "check_report.hpp"
#include "child_process.hpp"
#include "commands.hpp"
#include "common_options.hpp"
#include "json_output.hpp"
#include "log.hpp"
#include "plugin_check.hpp"
#include "process.hpp"
#include "shared_library.hpp"

namespace backplane {
namespace {

using check::CaseResult;

// Up to the name of a case.
std::string repeating_command(const std::filesystem::path &file, const CommonOptions &common,
                              std::optional<uint32_t> thread_count) {
    std::string command =
        fmt::format("{} check-plugin {}", shell_word(executable_path().string()),
                    shell_word((std::filesystem::current_path() / file).string()));
    for (const std::string &assignment : common.assignments) {
        command += " --set " + shell_word(assignment);
    }
    return command + (thread_count ? fmt::format(" -t {}", *thread_count) : "") + " --case ";
}

void print_result(const CaseResult &result, const std::string &command) {
    const std::string detail =
        result.outcome == check::Outcome::passed && result.error_share > 0
            ? fmt::format("{:.0f}% of the tolerance", 100 * result.error_share)
            : result.reason;
    fmt::print(results(), "  {:<12} {:<{}}{}\n", outcome_name(result.outcome), result.name,
               detail.empty() ? 1 : std::max<size_t>(57, result.name.size() + 1), detail);
    if (!command.empty()) {
        fmt::print(results(), "  {:<12} {}\n", "  repeat it:", command);
    }
    std::fflush(results());
}

Json to_json(const check::PluginResult &found, const std::string &command) {
    return {{"name", found.result.name},
            {"device", found.device_id.empty() ? Json() : Json(found.device_id)},
            {"status", outcome_name(found.result.outcome)},
            {"reason", found.result.reason},
            {"error_share", found.result.error_share},
            {"command", command.empty() ? Json() : Json(command)}};
}

// Prints a table for each device, and then the failures. The cases of the plugin as a whole count
// toward its first device.
void print_summary(std::vector<check::PluginResult> found, const std::string &command) {
    const auto has_device = [](const check::PluginResult &one) { return !one.device_id.empty(); };
    const auto first = std::ranges::find_if(found, has_device);
    const check::PluginResult lead = first == found.end() ? found.front() : *first;
    for (auto rest = found.begin(); rest != found.end();) {
        const check::PluginResult own = rest == found.begin() ? lead : *rest;
        const auto end = std::stable_partition(rest, found.end(), [&](const auto &one) {
            return !has_device(one) || one.device_id == own.device_id;
        });
        fmt::print(results(), "{}\n", own.subject);
        print_case_table({rest, end});
        for (; rest != end; ++rest) {
            if (rest->result.outcome == check::Outcome::failed) {
                print_result(rest->result, command + shell_word(rest->result.name));
            }
        }
    }
}

// The rules that need no operation hold even for a plugin that computes nothing.
bool has_shown_anything(const std::vector<check::PluginResult> &found) {
    const auto computes = [](const check::PluginResult &one) {
        constexpr std::string_view rules[] = {"abi", "lifetime", "error", "estimate", "claim"};
        return std::ranges::count(rules, group_of(one.result)) == 0;
    };
    const bool must_compute = std::ranges::any_of(found, computes);
    return std::ranges::any_of(found, [&](const check::PluginResult &one) {
        return one.result.outcome == check::Outcome::passed && computes(one) == must_compute;
    });
}

} // namespace

void check_plugin_command(CommandLine &line) {
    std::filesystem::path file;
    check::ConformanceOptions options;
    std::optional<uint32_t> thread_count;
    line.positional("FILE", file, "The plugin; each of its devices is checked");
    line.option("--filter", "TEXT", options.filter, "Run only the cases whose names contain this");
    line.option("--case", "NAME", options.name, "Run only the case of this name");
    bool times_operations = false;
    line.flag("--bench", times_operations, "Time each operation at real shapes instead");
    line.option("-t,--threads", "N", thread_count, "Threads that the plugin may use");
    CommonOptions common(line);
    line.parse();
    options.thread_count = thread_count.value_or(common.settings.count("threads"));
    reserve_standard_output();
    if (times_operations) {
        return print_operation_times(file, common, options);
    }

    std::map<check::Outcome, int> counts;
    Json cases = Json::array();
    std::vector<check::PluginResult> all;
    std::string heading;
    check::check_plugin(file, common.settings, options, [&](const check::PluginResult &found) {
        const std::string command =
            found.result.outcome == check::Outcome::failed
                ? repeating_command(file, common, thread_count) + shell_word(found.result.name)
                : "";
        ++counts[found.result.outcome];
        cases.push_back(to_json(found, command));
        all.push_back(found);
        if (!common.json && is_verbose()) {
            if (const std::string next = found.device_id + found.subject;
                std::exchange(heading, next) != next) {
                fmt::print(results(), "{}\n", found.subject);
            }
            print_result(found.result, command);
        }
    });
    if (cases.empty()) {
        throw UsageError(fmt::format("no case has '{}' {} its name; with -v and without --filter "
                                     "and --case, all are listed",
                                     options.name.empty() ? options.filter : options.name,
                                     options.name.empty() ? "in" : "as"));
    }

    if (common.json) {
        print_json({{"passed", counts[check::Outcome::passed]},
                    {"failed", counts[check::Outcome::failed]},
                    {"unsupported", counts[check::Outcome::unsupported]},
                    {"cases", cases}});
    } else {
        print_summary(all, repeating_command(file, common, thread_count));
        fmt::print(results(), "{} passed, {} failed, {} unsupported\n",
                   counts[check::Outcome::passed], counts[check::Outcome::failed],
                   counts[check::Outcome::unsupported]);
    }
    std::fflush(results());
    if (counts[check::Outcome::failed] > 0) {
        throw std::runtime_error(fmt::format("{} failed {} of {} cases", file.string(),
                                             counts[check::Outcome::failed], cases.size()));
    }
    if (!has_shown_anything(all)) {
        throw std::runtime_error(fmt::format(
            "{} declines every node that it was given, so nothing was checked; -v says which",
            file.string()));
    }
}

} // namespace backplane
