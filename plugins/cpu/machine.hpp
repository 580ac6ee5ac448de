// What the processor can do, and how much of the machine this process may use.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace backplane::cpu {

struct Machine {
    uint32_t allowed_cpus = 1;            // by the affinity mask
    uint32_t allowed_cores = 1;           // those, with the threads of one core counted once
    std::optional<uint32_t> cpu_quota;    // the tightest of its control groups, in whole CPUs
    uint64_t memory_total = 0;            // within the limits of its control groups
    uint64_t memory_free = 0;             // file cache that can be reclaimed counts as free
    std::optional<uint64_t> memory_limit; // if a control group allows less than there is
    std::string caches;                   // of the first allowed CPU: "L1d 32K, L1i 32K, L2 1024K"

    // A second thread on a core adds no bandwidth or multiplier, and one beyond the quota makes
    // all the others wait for it.
    uint32_t default_threads() const {
        return std::max(1U, std::min(allowed_cores, cpu_quota.value_or(allowed_cores)));
    }
};

std::vector<uint32_t> allowed_cpus();

// `root` is where proc/ and sys/ are found, on Linux.
Machine describe_machine(const std::vector<uint32_t> &cpus,
                         const std::filesystem::path &root = "/");

// An instruction set extension, as the processor reports it.
struct Feature {
    std::string_view name; // as a variant's list of features spells it
    bool present;
    bool enabled; // the operating system saves the registers that it needs
};

std::vector<Feature> processor_features();
std::string processor_name();

} // namespace backplane::cpu
