#include "check_report.hpp"

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "cases.hpp"
#include "device_limits.hpp"
#include "json_output.hpp"
#include "operation_bench.hpp"
#include "process.hpp"
#include "words.hpp"

namespace backplane {
namespace {

// ---- Cases -------------------------------------------------------------------------------------

struct CaseTally {
    std::string group;
    std::vector<std::string> types;
    std::array<int, 3> counts{}; // by outcome
    double error_share = 0;

    int count(check::Outcome outcome) const { return counts[static_cast<size_t>(outcome)]; }
    auto verdict() const {
        return std::tuple(group, types.empty(), count(check::Outcome::passed) > 0,
                          count(check::Outcome::failed) > 0);
    }
};

// Returns the first weight type that a case's name has, if it has any.
std::vector<std::string> type_in(std::string name) {
    std::erase(name, ',');
    for (const std::string &word : split_list(name, ' ')) {
        if (std::ranges::count(check::weight_types, word, check::type_name) != 0) {
            return {word};
        }
    }
    return {};
}

// Adds a tally to the one that has the same key, or else after the others of its group.
template <typename Key>
void merge_tally(std::vector<CaseTally> &tallies, const CaseTally &added, Key key) {
    const auto found = std::ranges::find(tallies, key(added), key);
    if (found == tallies.end()) {
        const auto last =
            std::ranges::find(tallies.rbegin(), tallies.rend(), added.group, &CaseTally::group);
        tallies.insert(last == tallies.rend() ? tallies.end() : last.base(), added);
        return;
    }
    if (found->types != added.types) {
        found->types.insert(found->types.end(), added.types.begin(), added.types.end());
    }
    std::ranges::transform(found->counts, added.counts, found->counts.begin(), std::plus());
    found->error_share = std::max(found->error_share, added.error_share);
}

std::string count_or_dash(int count) {
    return count == 0 ? "-" : std::to_string(count);
}

// ---- Times -------------------------------------------------------------------------------------

struct TimedWorkload {
    std::string name;
    check::Timing timing;
    std::optional<double> cpu_seconds;
};

// A device's limits are the best that it shows in any of these, or on a larger matrix.
DeviceLimits limits_of(const Device &device, uint32_t threads,
                       std::span<const TimedWorkload> rows) {
    DeviceLimits limits = measure_limits(device, threads).value_or(DeviceLimits{});
    for (const auto &[name, timing, cpu_seconds] : rows) {
        if (name.starts_with("matmul")) { // the data of the others may stay in a cache
            limits.bytes_per_second =
                std::max(limits.bytes_per_second, timing.bytes / timing.seconds);
            limits.operations_per_second =
                std::max(limits.operations_per_second, timing.operations / timing.seconds);
        }
    }
    return limits;
}

std::optional<double> share_of_limit(const check::Timing &timing, const DeviceLimits &limits) {
    if (limits.bytes_per_second == 0) {
        return std::nullopt;
    }
    return std::max(timing.bytes / limits.bytes_per_second,
                    timing.operations / limits.operations_per_second) /
           timing.seconds;
}

std::vector<TimedWorkload> time_beside_cpu(const Device &device, const Device &cpu,
                                           const check::ConformanceOptions &options) {
    std::vector<TimedWorkload> rows;
    for (const check::Workload &workload : check::all_workloads()) {
        if (!options.selects(workload.name)) {
            continue;
        }
        const auto own = check::time_workload(device, options.thread_count, workload);
        const auto of_cpu = own.empty() || device.plugin_name == cpu.plugin_name
                                ? own
                                : check::time_workload(cpu, options.thread_count, workload);
        for (size_t i = 0; i < own.size(); ++i) {
            rows.push_back({workload.name, own[i],
                            i < of_cpu.size() ? std::optional(of_cpu[i].seconds) : std::nullopt});
        }
    }
    return rows;
}

void print_times(const Device &device, const Device &cpu, std::span<const TimedWorkload> rows,
                 const DeviceLimits &limits) {
    constexpr auto line = "  {:<26}{:>7}{:>12}{:>10}{:>10}{:>10}{:>14}\n";
    fmt::print(results(), "{}: {}, beside {}\n", device.plugin_name, device.info.description,
               cpu.plugin_name);
    fmt::print(results(), line, "Operation", "Tokens", "Time (us)", "GB/s", "GFLOP/s", "Of limit",
               "Speed vs CPU");
    for (const auto &[name, timing, cpu_seconds] : rows) {
        const std::optional<double> share = share_of_limit(timing, limits);
        fmt::print(results(), line, name, timing.tokens,
                   fmt::format("{:.1f}", 1e6 * timing.seconds),
                   fmt::format("{:.1f}", 1e-9 * timing.bytes / timing.seconds),
                   fmt::format("{:.1f}", 1e-9 * timing.operations / timing.seconds),
                   share ? fmt::format("{:.0f}%", 100 * *share) : "-",
                   cpu_seconds ? fmt::format("{:.2f}x", *cpu_seconds / timing.seconds) : "-");
    }
    if (limits.bytes_per_second > 0) {
        fmt::print(results(),
                   "Its limits, as its best matmuls show them: {:.1f} GB/s and {:.1f} GFLOP/s.\n",
                   1e-9 * limits.bytes_per_second, 1e-9 * limits.operations_per_second);
    }
    if (rows.front().timing.has_transfers) {
        fmt::print(results(), "The times include transfers, since the plugin has no profile.\n");
    }
}

Json times_as_json(const Device &device, const Device &cpu, std::span<const TimedWorkload> rows,
                   const DeviceLimits &limits) {
    Json operations = Json::array();
    for (const auto &[name, timing, cpu_seconds] : rows) {
        const std::optional<double> share = share_of_limit(timing, limits);
        operations.push_back({{"name", name},
                              {"tokens", timing.tokens},
                              {"seconds", timing.seconds},
                              {"bytes", timing.bytes},
                              {"operations", timing.operations},
                              {"share_of_limit", share ? Json(*share) : Json()},
                              {"cpu_seconds", cpu_seconds ? Json(*cpu_seconds) : Json()}});
    }
    return {{"device", device.id},
            {"cpu", cpu.plugin_name},
            {"includes_transfers", rows.front().timing.has_transfers},
            {"bytes_per_second", limits.bytes_per_second},
            {"operations_per_second", limits.operations_per_second},
            {"times", operations}};
}

} // namespace

std::string group_of(const check::CaseResult &result) {
    return result.name.substr(0, result.name.find(' '));
}

void print_case_table(std::span<const check::PluginResult> found) {
    std::vector<CaseTally> by_type;
    for (const auto &[device, subject, result] : found) {
        CaseTally tally{group_of(result), type_in(result.name), {}, result.error_share};
        tally.counts[static_cast<size_t>(result.outcome)] = 1;
        merge_tally(by_type, tally, [](const CaseTally &t) { return std::pair(t.group, t.types); });
    }
    std::vector<CaseTally> lines;
    for (const CaseTally &tally : by_type) {
        merge_tally(lines, tally, [](const CaseTally &t) { return t.verdict(); });
    }

    constexpr auto line = "  {:<26}{:>6}{:>8}{:>13}{:>7}{}\n";
    fmt::print(results(), line, "Cases", "Passed", "Failed", "Unsupported", "Error", "  Types");
    for (const CaseTally &tally : lines) {
        fmt::print(results(), line, tally.group, count_or_dash(tally.count(check::Outcome::passed)),
                   count_or_dash(tally.count(check::Outcome::failed)),
                   count_or_dash(tally.count(check::Outcome::unsupported)),
                   tally.error_share > 0 ? fmt::format("{:.0f}%", 100 * tally.error_share) : "-",
                   tally.types.empty() ? "" : fmt::format("  {}", fmt::join(tally.types, " ")));
    }
}

void print_operation_times(const std::filesystem::path &file, const CommonOptions &common,
                           const check::ConformanceOptions &options) {
    const Registry own(common.settings, {.files = {file}, .linked = {}, .scan_directories = false});
    if (own.devices().empty()) {
        throw std::runtime_error(fmt::format("{} offers no device to time: {}", file.string(),
                                             own.plugins().front()->verdict().text()));
    }
    const Registry others = common.open_registry("none");
    const Device cpu = choose_devices(others, "none").back();

    Json devices = Json::array();
    for (const Device &device : own.devices()) {
        const std::vector<TimedWorkload> rows = time_beside_cpu(device, cpu, options);
        if (rows.empty()) {
            throw std::runtime_error(
                fmt::format("{} supports no operation{}, so there is nothing to time", device.id,
                            options.filter.empty() && options.name.empty() ? "" : " of that name"));
        }
        const DeviceLimits limits = limits_of(device, options.thread_count, rows);
        if (common.json) {
            devices.push_back(times_as_json(device, cpu, rows, limits));
        } else {
            print_times(device, cpu, rows, limits);
        }
    }
    if (common.json) {
        print_json({{"devices", devices}});
    }
}

} // namespace backplane
