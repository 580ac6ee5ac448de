#include "profile_table.hpp"

#include <algorithm>
#include <functional>

#include <fmt/core.h>

namespace backplane {
namespace {

constexpr double giga = 1e9;

template <class... Cells>
std::string table_line(const Cells &...cells) {
    std::string line =
        fmt::format("  {:<8} {:<34} {:>7} {:>10} {:>6} {:>9} {:>8} {:>10} {:>8}", cells...);
    return line.erase(line.find_last_not_of(' ') + 1) + "\n";
}

std::string percentage(double part, double whole) {
    return part > 0 && whole > 0 ? fmt::format("{:.1f}%", 100 * part / whole) : "";
}

std::string cost_line(std::string_view device, std::string_view name, const Cost &cost,
                      double stage_seconds, const DeviceLimits &limits = {}) {
    const auto rate = [&](uint64_t count) {
        return cost.seconds > 0 ? static_cast<double>(count) / cost.seconds : 0;
    };
    const auto rate_text = [&](uint64_t count) {
        return rate(count) > 0 ? fmt::format("{:.1f}", rate(count) / giga) : "";
    };
    return table_line(device, name, cost.calls > 0 ? std::to_string(cost.calls) : "",
                      fmt::format("{:.3f}", 1000 * cost.seconds),
                      percentage(cost.seconds, stage_seconds), rate_text(cost.bytes),
                      percentage(rate(cost.bytes), limits.bytes_per_second),
                      rate_text(cost.operations),
                      percentage(rate(cost.operations), limits.operations_per_second));
}

// The longest phase comes first. The limits are not those of a transfer.
std::string device_lines(const StageProfile &stage, uint32_t index, const ProfiledDevice &device) {
    const DeviceLimits limits = device.limits.value_or(DeviceLimits{});
    std::multimap<double, std::string, std::greater<>> phase_lines;
    std::string transfer_lines;
    Cost computing;
    for (const auto &[kind, cost] : stage.phases) {
        if (kind.device == index && kind.is_transfer) {
            transfer_lines += cost_line(device.id, kind.name, cost, stage.seconds);
        } else if (kind.device == index) {
            phase_lines.emplace(cost.seconds,
                                cost_line(device.id, kind.name, cost, stage.seconds, limits));
            computing += cost;
        }
    }
    std::string lines;
    for (const auto &[seconds, line] : phase_lines) {
        lines += line;
    }
    if (computing.calls > 0) {
        lines += cost_line(device.id, "all phases", computing, stage.seconds, limits);
    }
    return lines + transfer_lines;
}

template <class Seconds>
double sum_over_phases(const StageProfile &stage, Seconds seconds) {
    double sum = 0;
    for (const auto &[kind, cost] : stage.phases) {
        sum += seconds(kind, cost);
    }
    return sum;
}

double seconds_at(const DeviceLimits &limits, const Cost &cost) {
    return std::max(static_cast<double>(cost.bytes) / limits.bytes_per_second,
                    static_cast<double>(cost.operations) / limits.operations_per_second);
}

// Amdahl's law: what does not move still takes its time. Transfers would go with the CPU's work.
std::string gain_lines(const StageProfile &stage, std::span<const ProfiledDevice> devices) {
    const auto on_cpu = [&](const PhaseKind &kind) { return devices[kind.device].is_cpu; };
    if (std::ranges::none_of(stage.phases,
                             [&](const auto &phase) { return on_cpu(phase.first); })) {
        return "  Nothing runs on the CPU, so there is nothing left to move to a GPU.\n";
    }
    const double moving = sum_over_phases(stage, [&](const PhaseKind &kind, const Cost &cost) {
        return on_cpu(kind) || kind.is_transfer ? cost.seconds : 0;
    });
    const double staying = std::max(0.0, stage.seconds - moving);
    const std::string bound = staying > stage.seconds / 1000
                                  ? fmt::format("at most {:.2f}x", stage.seconds / staying)
                                  : "as much as the GPU is faster";
    std::string text = fmt::format(
        "  The CPU and transfers take {}. By Amdahl's law, moving that to a GPU gains {}",
        percentage(moving, stage.seconds), bound);
    for (const ProfiledDevice &gpu : devices) {
        if (!gpu.is_cpu && gpu.limits) {
            const double moved =
                sum_over_phases(stage, [&](const PhaseKind &kind, const Cost &cost) {
                    return on_cpu(kind) ? seconds_at(*gpu.limits, cost) : 0;
                });
            text += fmt::format(", and {:.2f}x at the limits of {}",
                                stage.seconds / (staying + moved), gpu.id);
        }
    }
    return text + ".\n";
}

} // namespace

std::string stage_table(std::string_view title, const StageProfile &stage,
                        std::span<const ProfiledDevice> devices) {
    std::string text = fmt::format("{}: steps {}, tokens {}, {:.3f} ms\n", title, stage.steps,
                                   stage.tokens, 1000 * stage.seconds);
    text += table_line("device", "phase", "calls", "ms", "share", "GB/s", "of limit", "Gop/s",
                       "of limit");
    for (uint32_t index = 0; index < devices.size(); ++index) {
        text += device_lines(stage, index, devices[index]);
    }
    const double busy =
        sum_over_phases(stage, [](const PhaseKind &, const Cost &cost) { return cost.seconds; });
    text += cost_line("host", "between phases", {.seconds = std::max(0.0, stage.seconds - busy)},
                      stage.seconds);
    if (const ExpertCounts &experts = stage.experts; experts.hits + experts.misses != 0) {
        text += fmt::format("  The cache of experts hit {:.1f}% of {} uses, and replaced {}.\n",
                            100 * experts.hit_rate(), experts.hits + experts.misses, experts.fills);
    }
    return text + gain_lines(stage, devices);
}

std::string profile_table(const Profile &profile, std::span<const ProfiledDevice> devices) {
    std::string text;
    for (const auto &[title, stage] :
         {std::pair("Prompt", &profile.prompt()), std::pair("Generation", &profile.generation())}) {
        if (stage->steps > 0) {
            text += "\n" + stage_table(title, *stage, devices);
        }
    }
    text += "\nLimits, measured on one large Q8_0 product:";
    for (const ProfiledDevice &device : devices) {
        text += fmt::format("\n  {:<8} ", device.id);
        text += device.limits ? fmt::format("{:.1f} GB/s, {:.1f} Gop/s",
                                            device.limits->bytes_per_second / giga,
                                            device.limits->operations_per_second / giga)
                              : "not measured";
    }
    return text;
}

} // namespace backplane
