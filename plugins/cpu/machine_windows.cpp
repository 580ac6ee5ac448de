// Only the processor group that the process starts in counts, and so at most 64 CPUs.
#include "machine.hpp"

#include <map>

#include "backplane/win32.hpp"

namespace backplane::cpu {
namespace {

using Part = SYSTEM_LOGICAL_PROCESSOR_INFORMATION;

// Cores, caches and the like, each with a mask of the CPUs that share it.
std::vector<Part> processor_parts() {
    DWORD bytes = 0;
    GetLogicalProcessorInformation(nullptr, &bytes);
    std::vector<Part> parts(bytes / sizeof(Part));
    return GetLogicalProcessorInformation(parts.data(), &bytes) ? parts : std::vector<Part>();
}

std::string list_caches(const std::vector<Part> &parts, uint32_t cpu) {
    std::map<std::string, DWORD> sizes;
    for (const Part &part : parts) {
        if (part.Relationship == RelationCache && (part.ProcessorMask >> cpu & 1)) {
            const char *kind = part.Cache.Type == CacheData          ? "d"
                               : part.Cache.Type == CacheInstruction ? "i"
                                                                     : "";
            sizes["L" + std::to_string(part.Cache.Level) + kind] = part.Cache.Size;
        }
    }
    std::string list;
    for (const auto &[name, bytes] : sizes) {
        list += (list.empty() ? "" : ", ") + name + " " + std::to_string(bytes / 1024) + "K";
    }
    return list;
}

} // namespace

std::vector<uint32_t> allowed_cpus() {
    DWORD_PTR allowed = 0;
    DWORD_PTR present = 0;
    GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present);
    std::vector<uint32_t> cpus;
    for (uint32_t cpu = 0; cpu < 8 * sizeof allowed; ++cpu) {
        // The mask is empty once a process has threads in several groups.
        if (allowed == 0 ? cpu < GetActiveProcessorCount(0) : allowed >> cpu & 1) {
            cpus.push_back(cpu);
        }
    }
    return cpus;
}

Machine describe_machine(const std::vector<uint32_t> &cpus, const std::filesystem::path &) {
    const std::vector<Part> parts = processor_parts();
    const auto is_allowed_core = [&](const Part &part) {
        return part.Relationship == RelationProcessorCore &&
               std::ranges::any_of(cpus,
                                   [&](uint32_t cpu) { return part.ProcessorMask >> cpu & 1; });
    };
    MEMORYSTATUSEX memory{.dwLength = sizeof memory};
    GlobalMemoryStatusEx(&memory);

    // Windows grants no memory that it could not back, whether it will be touched or not.
    return {.allowed_cpus = static_cast<uint32_t>(cpus.size()),
            .allowed_cores = static_cast<uint32_t>(std::ranges::count_if(parts, is_allowed_core)),
            .memory_total = memory.ullTotalPhys,
            .memory_free = std::min(memory.ullAvailPhys, memory.ullAvailPageFile),
            .caches = cpus.empty() ? "" : list_caches(parts, cpus.front())};
}

} // namespace backplane::cpu
