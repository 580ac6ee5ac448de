#include "memory_lock.hpp"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <iterator>
#include <sstream>
#include <system_error>

#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

namespace backplane {
namespace {

struct Region {
    uintptr_t start;
    uint64_t size;
    unsigned flags; // of mlock2
};

// Returns the regions that can be written and belong to no file.
std::vector<Region> allocated_regions() {
    std::vector<Region> regions;
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
        uintptr_t start = 0;
        uintptr_t end = 0;
        char dash = 0;
        std::string access;
        std::string offset;
        std::string device;
        uint64_t inode = 0;
        std::istringstream(line) >> std::hex >> start >> dash >> end >> access >> offset >>
            device >> inode;
        if (access == "rw-p" && inode == 0) {
            regions.push_back({start, end - start, MLOCK_ONFAULT});
        }
    }
    return regions;
}

uint64_t size_of(const std::vector<Region> &regions) {
    uint64_t size = 0;
    for (const Region &region : regions) {
        size += region.size;
    }
    return size;
}

std::string size_text(uint64_t bytes) {
    return bytes < (10 << 20) ? fmt::format("{} KiB", bytes >> 10)
                              : fmt::format("{} MiB", bytes >> 20);
}

std::string cause_of(int error, uint64_t size) {
    rlimit limit{};
    if (::getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur < size) {
        return fmt::format("the limit is {}; raise it with `ulimit -l`, or with memlock in "
                           "/etc/security/limits.conf",
                           size_text(limit.rlim_cur));
    }
    return std::generic_category().message(error);
}

} // namespace

std::optional<std::string>
lock_in_memory(const std::vector<std::span<const std::byte>> &in_place,
               const std::function<void(uint64_t done, uint64_t total)> &progress) {
    std::vector<Region> regions;
    regions.reserve(in_place.size());
    for (const std::span<const std::byte> bytes : in_place) {
        regions.push_back({reinterpret_cast<uintptr_t>(bytes.data()), bytes.size(), 0});
    }
    // With no limit to stop it, the kernel would kill the process instead.
    const auto memory = static_cast<uint64_t>(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE));
    if (size_of(regions) > memory) {
        return fmt::format("cannot lock {} in memory: the machine has {}",
                           size_text(size_of(regions)), size_text(memory));
    }
    std::ranges::copy(allocated_regions(), std::back_inserter(regions));

    constexpr uint64_t bytes_at_once = 64 << 20;
    const uint64_t total = size_of(regions);
    uint64_t done = 0;
    for (const Region &region : regions) {
        for (uint64_t offset = 0; offset < region.size; offset += bytes_at_once) {
            const uint64_t size = std::min(bytes_at_once, region.size - offset);
            void *start = reinterpret_cast<void *>(region.start + offset);
            // A region that another thread has freed since the list was read is no failure.
            if (const int error = ::mlock2(start, size, region.flags) == 0 ? 0 : errno;
                error != 0 && (region.flags == 0 || ::msync(start, size, MS_ASYNC) == 0)) {
                ::munlockall();
                return fmt::format("cannot lock {} in memory: {}", size_text(total),
                                   cause_of(error, total));
            }
            progress(done += size, total);
        }
    }
    return std::nullopt;
}

} // namespace backplane
