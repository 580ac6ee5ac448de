// The two tables that check-plugin prints.
#pragma once

#include <filesystem>
#include <span>

#include "common_options.hpp"
#include "plugin_check.hpp"

namespace backplane {

// Returns the first word of a case's name: its operation, or its group of rules.
std::string group_of(const check::CaseResult &result);

// Prints one line for each operation and set of weight types that fared alike.
void print_case_table(std::span<const check::PluginResult> found);

// Times the operations whose names the options select, on each device of the plugin and on the CPU.
void print_operation_times(const std::filesystem::path &file, const CommonOptions &common,
                           const check::ConformanceOptions &options);

} // namespace backplane
