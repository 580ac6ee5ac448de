// Runs a device through every case, beside the reference.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "device.hpp"

namespace backplane::check {

enum class Outcome { passed, failed, unsupported };

std::string_view outcome_name(Outcome outcome);

struct CaseResult {
    std::string name;
    Outcome outcome = Outcome::passed;
    std::string reason;     // unless it passed
    double error_share = 0; // if it passed: its largest error over the tolerance
};

struct ConformanceOptions {
    std::string filter; // runs only the cases whose names contain this
    uint32_t thread_count = 0;
};

// Each case has a session of its own, so one that fails does not disturb the next.
void run_conformance(const Device &device, const ConformanceOptions &options,
                     const std::function<void(const CaseResult &)> &report);

} // namespace backplane::check
