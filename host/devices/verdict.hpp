// Says what became of a plugin, in words for the user.
#pragma once

#include <string>
#include <string_view>

namespace backplane {

enum class PluginStatus {
    active,
    superseded,   // another plugin serves the same hardware better, or has the same name
    no_devices,   // it registered, with none
    declined,     // it returned NULL
    disabled,     // by the setting plugins.disable
    invalid,      // it is no plugin, is not safe to load, or computes wrongly
    incompatible, // it was built for another processor, or another major version of the ABI
    crashed,      // it died, threw or ended the process
    timeout,
};

// Returns a word such as "active" or "no-devices".
std::string_view status_name(PluginStatus status);

struct Verdict {
    PluginStatus status = PluginStatus::active;
    std::string reason;
    std::string hint; // what the user can do, if anything

    std::string text() const { return hint.empty() ? reason : reason + "; " + hint; }

    // Returns whether something is broken, and not merely absent or unwanted.
    bool is_fault() const { return status >= PluginStatus::invalid; }
};

// `name` is what plugins.disable would take, and `stage` completes "it hung ...".
Verdict crash_verdict(std::string_view name, std::string reason);
Verdict timeout_verdict(std::string_view name, std::string_view stage, double seconds);

// Describes the exception that is being handled, as in "it threw an exception (no memory)".
std::string current_exception_text();

} // namespace backplane
