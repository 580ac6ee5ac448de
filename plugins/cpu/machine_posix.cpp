#include "machine.hpp"

#include <algorithm>
#include <charconv>
#include <set>
#include <sstream>
#include <string>
#include <string_view>

#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

namespace backplane::cpu {
namespace {

// Every variant reads all this at each start of the program. Streams and paths would take longer
// than the kernel does, so the files are read whole, once each, and their names are plain strings.

// Without the last newline. Empty for a missing file.
std::string text_of(const std::string &file) {
    std::string text;
    if (const int descriptor = open(file.c_str(), O_RDONLY | O_CLOEXEC); descriptor >= 0) {
        char piece[4096];
        for (ssize_t count = 0; (count = read(descriptor, piece, sizeof piece)) > 0;) {
            text.append(piece, static_cast<size_t>(count));
        }
        close(descriptor);
    }
    text.erase(text.find_last_not_of('\n') + 1);
    return text;
}

// Nothing for an empty text, and for "max" and -1, which both mean no limit.
std::optional<uint64_t> number_in(std::string_view text) {
    text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
    uint64_t number = 0;
    const auto result = std::from_chars(text.data(), text.data() + text.size(), number);
    return result.ec == std::errc() ? std::optional(number) : std::nullopt;
}

// On the line that begins with that word.
uint64_t number_after(const std::string &text, const std::string &word) {
    const size_t start = ("\n" + text).find("\n" + word + " ");
    return start == std::string::npos
               ? 0
               : number_in(std::string_view(text).substr(start + word.size())).value_or(0);
}

struct ControlGroup {
    std::string folder; // ends with a slash
    bool is_unified;    // of version 2
};

// The process's control group and its ancestors, in version 2 and under version 1's controller. In
// a container only the top ones exist.
std::vector<ControlGroup> control_groups(const std::string &root, const std::string &memberships,
                                         const std::string &controller) {
    std::vector<ControlGroup> groups;
    std::istringstream lines(memberships);
    for (std::string id, controllers, path; std::getline(lines, id, ':') &&
                                            std::getline(lines, controllers, ':') &&
                                            std::getline(lines, path);) {
        const bool unified = controllers.empty();
        if (unified ||
            ("," + controllers + ",").find("," + controller + ",") != std::string::npos) {
            const std::string top = root + "sys/fs/cgroup" + (unified ? "" : "/" + controller);
            path += path.ends_with('/') ? "" : "/";
            for (size_t end = 0; (end = path.find('/', end)) != std::string::npos;) {
                groups.push_back({top + path.substr(0, ++end), unified});
            }
        }
    }
    return groups;
}

std::optional<uint32_t> cpu_quota_of(const ControlGroup &group) {
    const std::string text =
        text_of(group.folder + (group.is_unified ? "cpu.max" : "cpu.cfs_quota_us"));
    const uint64_t quota = number_in(text).value_or(0);
    if (quota == 0) {
        return std::nullopt;
    }
    const uint64_t period =
        number_in(group.is_unified ? text.substr(std::min(text.find(' '), text.size()))
                                   : text_of(group.folder + "cpu.cfs_period_us"))
            .value_or(0);
    if (period == 0) {
        return std::nullopt;
    }
    return static_cast<uint32_t>(std::max<uint64_t>(1, quota / period));
}

void apply_memory_limit(const ControlGroup &group, Machine &machine) {
    constexpr uint64_t unlimited = uint64_t{1} << 62; // version 1 gives almost 2^63 for none
    const auto read_either = [&](const char *unified, const char *older) {
        return number_in(text_of(group.folder + (group.is_unified ? unified : older)));
    };
    const uint64_t limit = read_either("memory.max", "memory.limit_in_bytes").value_or(unlimited);
    if (limit >= unlimited) {
        return;
    }
    uint64_t used = read_either("memory.current", "memory.usage_in_bytes").value_or(0);
    const std::string statistics = text_of(group.folder + "memory.stat");
    for (const std::string cache : {"active_file", "inactive_file"}) {
        used -=
            std::min(used, number_after(statistics, (group.is_unified ? "" : "total_") + cache));
    }
    if (limit < machine.memory_total) {
        machine.memory_limit = machine.memory_total = limit;
    }
    machine.memory_free = std::min(machine.memory_free, limit - std::min(limit, used));
}

std::string cpu_folder(uint32_t cpu, const std::string &root) {
    return root + "sys/devices/system/cpu/cpu" + std::to_string(cpu);
}

std::string list_caches(uint32_t cpu, const std::string &root) {
    std::string list;
    for (int index = 0;; ++index) {
        const std::string folder = cpu_folder(cpu, root) + "/cache/index" + std::to_string(index);
        const std::string size = text_of(folder + "/size");
        if (size.empty()) {
            return list;
        }
        const std::string type = text_of(folder + "/type");
        list.append(list.empty() ? "L" : ", L").append(text_of(folder + "/level"));
        list.append(type == "Data" ? "d " : type == "Instruction" ? "i " : " ").append(size);
    }
}

// A list reads "0,64" or "0-1". The CPU at its end is of a core that is counted by then.
uint32_t count_cores(const std::vector<uint32_t> &cpus, const std::string &root) {
    std::set<uint64_t> first_siblings;
    std::set<uint64_t> last_siblings;
    for (const uint32_t cpu : cpus) {
        if (!last_siblings.contains(cpu)) {
            const std::string list =
                text_of(cpu_folder(cpu, root) + "/topology/thread_siblings_list");
            first_siblings.insert(number_in(list).value_or(cpu));
            last_siblings.insert(number_in(list.substr(list.find_last_of(",-") + 1)).value_or(cpu));
        }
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

Machine describe_machine(const std::vector<uint32_t> &cpus, const std::filesystem::path &root) {
    const std::string top = (root / "").string();
    const std::string memory = text_of(top + "proc/meminfo");
    Machine machine{.allowed_cpus = static_cast<uint32_t>(cpus.size()),
                    .allowed_cores = count_cores(cpus, top),
                    .memory_total = 1024 * number_after(memory, "MemTotal:"),
                    .memory_free = 1024 * number_after(memory, "MemAvailable:"),
                    .caches = cpus.empty() ? "" : list_caches(cpus.front(), top)};

    const std::string memberships = text_of(top + "proc/self/cgroup");
    for (const ControlGroup &group : control_groups(top, memberships, "cpu")) {
        if (const auto quota = cpu_quota_of(group)) {
            machine.cpu_quota = std::min(*quota, machine.cpu_quota.value_or(*quota));
        }
    }
    for (const ControlGroup &group : control_groups(top, memberships, "memory")) {
        apply_memory_limit(group, machine);
    }
    return machine;
}

} // namespace backplane::cpu
