// Runs a device through every case, beside the reference.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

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
    std::string name; // or only the one of this name

    bool selects(std::string_view case_name) const;
};

// A device is put through these cases: first the ABI's rules, and then the operations.
struct DeviceCase {
    std::string name;

    // Returns its largest error over the tolerance, or throws.
    std::function<double(const Device &device, uint32_t thread_count)> body;

    // A case of something optional is left out for a device that does not offer it.
    std::function<bool(const Device &device)> applies_to;

    bool applies(const Device &device) const { return !applies_to || applies_to(device); }

    // It has a session of its own, so one that fails does not disturb the next.
    CaseResult run(const Device &device, uint32_t thread_count) const;
};

std::vector<DeviceCase> device_cases(const ConformanceOptions &options);

void run_conformance(const Device &device, const ConformanceOptions &options,
                     const std::function<void(const CaseResult &)> &report);

// Returns the cases for the rules of backplane/plugin.h on sizes, lifetimes and errors.
std::vector<DeviceCase> contract_cases();

// Returns the cases for what a plugin declines, estimates, frees and promises.
std::vector<DeviceCase> claim_cases();

// Makes a case that has no error to report, but holds or throws.
DeviceCase rule_case(std::string name, void (*check)(const Device &device, uint32_t thread_count),
                     std::function<bool(const Device &device)> applies_to = {});

} // namespace backplane::check
