// What --profile leaves behind: a table on standard error and, if asked for, a trace.
#pragma once

#include "device.hpp"
#include "file.hpp"
#include "profile.hpp"

namespace backplane {

class Profiler {
public:
    // An empty path asks for no trace. One that cannot be written fails here, before the run.
    explicit Profiler(const std::filesystem::path &trace_path);

    Profile &profile() { return profile_; }

    // Measures the devices' limits, for which their memory should be free again.
    void report(std::span<const Device> devices, uint32_t threads);

private:
    void write_trace(std::span<const Device> devices);

    Profile profile_;
    std::optional<OutputFile> trace_file_;
};

} // namespace backplane
