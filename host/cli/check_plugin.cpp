#include <cstdio>
#include <map>
#include <utility>

#include <fmt/core.h>

#include "child_process.hpp"
#include "commands.hpp"
#include "common_options.hpp"
#include "json_output.hpp"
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

} // namespace

void check_plugin_command(CommandLine &line) {
    std::filesystem::path file;
    check::ConformanceOptions options;
    std::optional<uint32_t> thread_count;
    line.positional("FILE", file, "The plugin; each of its devices is checked");
    line.option("--filter", "TEXT", options.filter, "Run only the cases whose names contain this");
    line.option("--case", "NAME", options.name, "Run only the case of this name");
    line.option("-t,--threads", "N", thread_count, "Threads that the plugin may use");
    CommonOptions common(line);
    line.parse();
    options.thread_count = thread_count.value_or(common.settings.count("threads"));
    reserve_standard_output();

    std::map<check::Outcome, int> counts;
    Json cases = Json::array();
    std::string heading;
    check::check_plugin(file, common.settings, options, [&](const check::PluginResult &found) {
        const std::string command =
            found.result.outcome == check::Outcome::failed
                ? repeating_command(file, common, thread_count) + shell_word(found.result.name)
                : "";
        ++counts[found.result.outcome];
        cases.push_back(to_json(found, command));
        if (!common.json) {
            if (const std::string next = found.device_id + found.subject;
                std::exchange(heading, next) != next) {
                fmt::print(results(), "{}\n", found.subject);
            }
            print_result(found.result, command);
        }
    });
    if (cases.empty()) {
        throw UsageError(fmt::format("no case has '{}' {} its name; without --filter and --case, "
                                     "all are listed",
                                     options.name.empty() ? options.filter : options.name,
                                     options.name.empty() ? "in" : "as"));
    }

    if (common.json) {
        print_json({{"passed", counts[check::Outcome::passed]},
                    {"failed", counts[check::Outcome::failed]},
                    {"unsupported", counts[check::Outcome::unsupported]},
                    {"cases", cases}});
    } else {
        fmt::print(results(), "{} passed, {} failed, {} unsupported\n",
                   counts[check::Outcome::passed], counts[check::Outcome::failed],
                   counts[check::Outcome::unsupported]);
    }
    if (counts[check::Outcome::failed] > 0) {
        std::fflush(results());
        throw std::runtime_error(fmt::format("{} failed {} of {} cases", file.string(),
                                             counts[check::Outcome::failed], cases.size()));
    }
}

} // namespace backplane
