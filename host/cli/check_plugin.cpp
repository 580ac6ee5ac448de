#include <cstdio>
#include <map>

#include <fmt/core.h>

#include "commands.hpp"
#include "common_options.hpp"
#include "conformance.hpp"
#include "json_output.hpp"

namespace backplane {
namespace {

using check::CaseResult;
using check::Outcome;

void print_result(const CaseResult &result) {
    const std::string detail =
        result.outcome == Outcome::passed
            ? fmt::format("{:.0f}% of the tolerance", 100 * result.error_share)
            : result.reason;
    fmt::print("  {:<12} {:<56} {}\n", outcome_name(result.outcome), result.name, detail);
    std::fflush(stdout); // if the plugin crashes, the last line shows where
}

Json to_json(const Device &device, const CaseResult &result) {
    return {{"name", result.name},
            {"device", device.id},
            {"status", outcome_name(result.outcome)},
            {"reason", result.reason},
            {"error_share", result.error_share}};
}

} // namespace

void check_plugin_command(CommandLine &line) {
    std::filesystem::path file;
    std::string filter;
    std::optional<uint32_t> thread_count;
    line.positional("FILE", file, "The plugin; each of its devices is checked");
    line.option("--filter", "TEXT", filter, "Run only the cases whose names contain this");
    line.option("-t,--threads", "N", thread_count, "Threads that the plugin may use");
    CommonOptions common(line);
    line.parse();

    const Registry registry(common.settings, {.files = {file}, .scan_directories = false});
    if (registry.devices().empty()) {
        throw std::runtime_error(fmt::format("{} offers no device to check: {}", file.string(),
                                             registry.plugins().front()->verdict().text()));
    }

    const check::ConformanceOptions options = {
        filter, thread_count.value_or(common.settings.count("threads"))};
    std::map<Outcome, int> counts;
    Json cases = Json::array();
    for (const Device &device : registry.devices()) {
        if (!common.json) {
            fmt::print("{}: {}\n", device.plugin_name, device.info.description);
        }
        check::run_conformance(device, options, [&](const CaseResult &result) {
            ++counts[result.outcome];
            cases.push_back(to_json(device, result));
            if (!common.json) {
                print_result(result);
            }
        });
    }
    if (cases.empty()) {
        throw UsageError(fmt::format(
            "--filter: no case has '{}' in its name; without --filter, all are listed", filter));
    }

    if (common.json) {
        print_json({{"passed", counts[Outcome::passed]},
                    {"failed", counts[Outcome::failed]},
                    {"unsupported", counts[Outcome::unsupported]},
                    {"cases", cases}});
    } else {
        fmt::print("{} passed, {} failed, {} unsupported\n", counts[Outcome::passed],
                   counts[Outcome::failed], counts[Outcome::unsupported]);
    }
    if (counts[Outcome::failed] > 0) {
        std::fflush(stdout);
        throw std::runtime_error(
            fmt::format("{} failed {} of {} cases; --filter with a case's name repeats it",
                        file.string(), counts[Outcome::failed], cases.size()));
    }
}

} // namespace backplane
