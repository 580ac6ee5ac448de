#include "verdict.hpp"

#include <exception>
#include <utility>

#include <fmt/core.h>

namespace backplane {

std::string_view status_name(PluginStatus status) {
    switch (status) {
    case PluginStatus::active:
        return "active";
    case PluginStatus::superseded:
        return "superseded";
    case PluginStatus::no_devices:
        return "no-devices";
    case PluginStatus::declined:
        return "declined";
    case PluginStatus::disabled:
        return "disabled";
    case PluginStatus::invalid:
        return "invalid";
    case PluginStatus::incompatible:
        return "incompatible";
    case PluginStatus::crashed:
        return "crashed";
    case PluginStatus::timeout:
        return "timeout";
    }
    return "unknown";
}

Verdict crash_verdict(std::string_view name, std::string reason) {
    return {PluginStatus::crashed, std::move(reason),
            fmt::format("update the plugin or its driver, or add {} to plugins.disable", name)};
}

Verdict timeout_verdict(std::string_view name, std::string_view stage, double seconds) {
    return {
        PluginStatus::timeout, fmt::format("it gave no answer in {:g} s {}", seconds, stage),
        fmt::format("raise plugins.timeout for a slow driver, or add {} to plugins.disable", name)};
}

std::string current_exception_text() {
    try {
        throw;
    } catch (const std::exception &error) {
        return fmt::format("threw an exception ({})", error.what());
    } catch (...) {
        return "threw an exception";
    }
}

} // namespace backplane
