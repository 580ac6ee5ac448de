// This is the side of check-plugin that runs the plugin's code, and tells a supervisor how it goes.
#pragma once

#include <filesystem>
#include <functional>

#include "child_process.hpp"
#include "conformance.hpp"
#include "settings.hpp"

namespace backplane::check {

inline constexpr const char *loading_case = "lifetime registration";
inline constexpr const char *reloading_case = "lifetime registration after shutdown";
inline constexpr const char *silence_case = "lifetime silence"; // it needs a worker to itself
inline constexpr const char *leaving_case = "lifetime shutdown and exit";

// The worker sends these to its supervisor.
inline constexpr const char *begins = "begins";   // with a name, a device id and a subject
inline constexpr const char *ends = "ends";       // with an outcome, a reason and an error share
inline constexpr const char *refuses = "refuses"; // with the plugin's verdict

struct Worker {
    // Leaves out the first `skipped` cases, which an earlier worker has begun.
    void run(size_t skipped) const;

    std::filesystem::path file;
    Settings settings;
    ConformanceOptions options;
    std::function<void(const Message &)> send;
};

// Runs it in a child, whose channel takes the place of `send`. What it prints goes to standard
// error.
ChildProcess start_worker(Worker worker, size_t skipped);

} // namespace backplane::check
