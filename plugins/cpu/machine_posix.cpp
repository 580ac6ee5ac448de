#include "machine.hpp"

#include <algorithm>
#include <fstream>
#include <limits>
#include <set>
#include <string>

#include <sched.h>

namespace backplane::cpu {
namespace {

namespace fs = std::filesystem;

// Nothing for a missing file, and for "max" and -1, which both mean no limit.
std::optional<uint64_t> number_in(std::istream &&text) {
    int64_t number = 0;
    return text >> number && number >= 0 ? std::optional<uint64_t>(number) : std::nullopt;
}

// A file that has been read up to the end of a line's first word.
std::ifstream after_word(const fs::path &file, const std::string &wanted) {
    std::ifstream text(file);
    for (std::string word; text >> word && word != wanted;) {
        text.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
    }
    return text;
}

// The folders of the process's control group and its ancestors, in version 2 and under version 1's
// controller. In a container only the top ones exist.
std::vector<fs::path> control_groups(const fs::path &root, const std::string &controller) {
    std::vector<fs::path> folders;
    std::ifstream memberships(root / "proc/self/cgroup");
    for (std::string id, controllers, group; std::getline(memberships, id, ':') &&
                                             std::getline(memberships, controllers, ':') &&
                                             std::getline(memberships, group);) {
        const bool unified = controllers.empty();
        if (unified ||
            ("," + controllers + ",").find("," + controller + ",") != std::string::npos) {
            fs::path folder = root / "sys/fs/cgroup" / (unified ? "" : controller);
            folders.push_back(folder);
            for (const fs::path &name : fs::path(group).relative_path()) {
                folders.push_back(folder /= name);
            }
        }
    }
    return folders;
}

std::optional<uint32_t> cpu_quota_of(const fs::path &group) {
    int64_t quota = 0;
    int64_t period = 0;
    if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
        std::ifstream(group / "cpu.cfs_quota_us") >> quota;
        std::ifstream(group / "cpu.cfs_period_us") >> period;
    }
    if (quota <= 0 || period <= 0) {
        return std::nullopt;
    }
    return static_cast<uint32_t>(std::max<int64_t>(1, quota / period));
}

struct MemoryFiles {
    const char *limit;
    const char *usage;
    const char *statistic_prefix;
};

void apply_memory_limit(const fs::path &group, const MemoryFiles &files, Machine &machine) {
    const auto limit = number_in(std::ifstream(group / files.limit));
    if (!limit) {
        return;
    }
    uint64_t used = number_in(std::ifstream(group / files.usage)).value_or(0);
    for (const std::string cache : {"active_file", "inactive_file"}) {
        const auto bytes =
            number_in(after_word(group / "memory.stat", files.statistic_prefix + cache));
        used -= std::min(used, bytes.value_or(0));
    }
    if (*limit < machine.memory_total) {
        machine.memory_limit = machine.memory_total = *limit;
    }
    machine.memory_free = std::min(machine.memory_free, *limit - std::min(*limit, used));
}

fs::path cpu_folder(uint32_t cpu, const fs::path &root) {
    return root / "sys/devices/system/cpu" / ("cpu" + std::to_string(cpu));
}

std::string list_caches(uint32_t cpu, const fs::path &root) {
    std::string list;
    for (int index = 0;; ++index) {
        const fs::path folder = cpu_folder(cpu, root) / "cache" / ("index" + std::to_string(index));
        std::string level;
        std::string type;
        std::string size;
        if (!(std::ifstream(folder / "level") >> level && std::ifstream(folder / "type") >> type &&
              std::ifstream(folder / "size") >> size)) {
            return list;
        }
        list.append(list.empty() ? "L" : ", L").append(level);
        list.append(type == "Data" ? "d " : type == "Instruction" ? "i " : " ").append(size);
    }
}

uint32_t count_cores(const std::vector<uint32_t> &cpus, const fs::path &root) {
    std::set<uint64_t> first_siblings;
    for (const uint32_t cpu : cpus) {
        const fs::path folder = cpu_folder(cpu, root);
        first_siblings.insert(
            number_in(std::ifstream(folder / "topology/thread_siblings_list")).value_or(cpu));
    }
    return static_cast<uint32_t>(first_siblings.size());
}

} // namespace

std::vector<uint32_t> allowed_cpus() {
    cpu_set_t mask[8] = {}; // Linux counts up to 8,192 CPUs
    sched_getaffinity(0, sizeof mask, mask);
    std::vector<uint32_t> cpus;
    for (uint32_t cpu = 0; cpu < 8 * sizeof mask; ++cpu) {
        if (CPU_ISSET_S(cpu, sizeof mask, mask)) {
            cpus.push_back(cpu);
        }
    }
    return cpus;
}

Machine describe_machine(const std::vector<uint32_t> &cpus, const fs::path &root) {
    const auto system_memory = [&](const std::string &field) {
        return 1024 * number_in(after_word(root / "proc/meminfo", field)).value_or(0);
    };
    Machine machine{.allowed_cpus = static_cast<uint32_t>(cpus.size()),
                    .allowed_cores = count_cores(cpus, root),
                    .memory_total = system_memory("MemTotal:"),
                    .memory_free = system_memory("MemAvailable:"),
                    .caches = cpus.empty() ? "" : list_caches(cpus.front(), root)};

    for (const fs::path &group : control_groups(root, "cpu")) {
        if (const auto quota = cpu_quota_of(group)) {
            machine.cpu_quota = std::min(*quota, machine.cpu_quota.value_or(*quota));
        }
    }
    for (const fs::path &group : control_groups(root, "memory")) {
        apply_memory_limit(group, {"memory.max", "memory.current", ""}, machine);
        apply_memory_limit(group, {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_"},
                           machine);
    }
    return machine;
}

} // namespace backplane::cpu
