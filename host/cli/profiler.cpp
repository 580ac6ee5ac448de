#include "profiler.hpp"

#include <cmath>

#include "json_output.hpp"
#include "log.hpp"
#include "profile_table.hpp"

namespace backplane {
namespace {

// The trace is in the JSON format of Chrome's tracing, and each device shows as a thread.
Json track_name(const Device &device, size_t index) {
    return {{"name", "thread_name"},
            {"ph", "M"},
            {"pid", 1},
            {"tid", index + 1},
            {"args", {{"name", device.id + " (" + device.info.description + ")"}}}};
}

// It counts in microseconds. Eighths of one are exact in binary and in a viewer's nanoseconds, so
// that rounding makes no neighbours overlap.
double trace_time(double seconds) {
    return std::round(8e6 * seconds) / 8;
}

Json slice(const TraceEvent &event) {
    const double start = trace_time(event.start);
    return {{"name", event.kind->name},
            {"cat", event.kind->is_transfer ? "transfer" : "compute"},
            {"ph", "X"},
            {"pid", 1},
            {"tid", event.kind->device + 1},
            {"ts", start},
            {"dur", trace_time(event.start + event.cost.seconds) - start},
            {"args", {{"bytes", event.cost.bytes}, {"operations", event.cost.operations}}}};
}

} // namespace

Profiler::Profiler(const std::filesystem::path &trace_path) : profile_(!trace_path.empty()) {
    if (!trace_path.empty()) {
        trace_file_.emplace(trace_path);
    }
}

void Profiler::report(std::span<const Device> devices, uint32_t threads) {
    // An idle GPU is measured all the same, to tell what it could gain.
    std::vector<ProfiledDevice> profiled;
    for (uint32_t index = 0; index < devices.size(); ++index) {
        const Device &device = devices[index];
        const bool matters = !device.is_cpu() || profile_.has_used(index);
        profiled.push_back(
            {device.id, device.is_cpu(), matters ? measure_limits(device, threads) : std::nullopt});
    }
    log_info(profile_table(profile_, profiled));
    if (trace_file_) {
        write_trace(devices);
    }
}

// An event at a time, since a long run has millions.
void Profiler::write_trace(std::span<const Device> devices) {
    std::string text = R"({"traceEvents": [)";
    const auto add = [&](const Json &event) {
        text += text.ends_with('[') ? "\n" : ",\n";
        text += event.dump(-1, ' ', false, Json::error_handler_t::replace);
    };
    for (size_t index = 0; index < devices.size(); ++index) {
        add(track_name(devices[index], index));
    }
    for (const TraceEvent &event : profile_.trace()) {
        add(slice(event));
    }
    text += "\n]}\n";
    trace_file_->write(0, std::as_bytes(std::span(text)));
    trace_file_->commit();
}

} // namespace backplane
