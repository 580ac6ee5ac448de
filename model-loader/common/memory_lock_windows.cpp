#include "memory_lock.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "backplane/win32.hpp"

namespace backplane {
namespace {

using Bytes = std::span<const std::byte>;

constexpr size_t bytes_at_once = 64 << 20;

// Page tables and code need this room in the working set, beside what is locked.
constexpr size_t spare_bytes = 64 << 20;

// Returns all zeros past the end of the address space.
MEMORY_BASIC_INFORMATION region_at(const void *address) {
    MEMORY_BASIC_INFORMATION region{};
    VirtualQuery(address, &region, sizeof region);
    return region;
}

// Returns whether the region can be written and belongs to no file.
bool is_allocated(const MEMORY_BASIC_INFORMATION &region) {
    return region.State == MEM_COMMIT && region.Type == MEM_PRIVATE &&
           region.Protect == PAGE_READWRITE;
}

std::vector<Bytes> allocated_regions() {
    std::vector<Bytes> regions;
    const std::byte *start = nullptr;
    for (MEMORY_BASIC_INFORMATION region; (region = region_at(start)).RegionSize != 0;
         start += region.RegionSize) {
        if (is_allocated(region)) {
            regions.emplace_back(start, region.RegionSize);
        }
    }
    return regions;
}

// A piece of the heap may have been given back since the list was made, which is no failure.
bool is_gone(Bytes piece) {
    const MEMORY_BASIC_INFORMATION region = region_at(piece.data());
    return region.Type != MEM_MAPPED && (!is_allocated(region) || region.RegionSize < piece.size());
}

void *address_of(Bytes piece) {
    return const_cast<std::byte *>(piece.data());
}

} // namespace

std::optional<std::string>
lock_in_memory(const std::vector<Bytes> &in_place,
               const std::function<void(uint64_t done, uint64_t total)> &progress) {
    std::vector<Bytes> pieces;
    uint64_t total = 0;
    for (const std::vector<Bytes> &regions : {in_place, allocated_regions()}) {
        for (const Bytes region : regions) {
            for (size_t offset = 0; offset < region.size(); offset += bytes_at_once) {
                pieces.push_back(
                    region.subspan(offset, std::min(bytes_at_once, region.size() - offset)));
            }
            total += region.size();
        }
    }
    const auto refusal = [&](const std::string &cause) {
        return fmt::format("cannot lock {} MiB in memory: {}", (total >> 20) + 1, cause);
    };
    MEMORYSTATUSEX memory{.dwLength = sizeof memory};
    if (GlobalMemoryStatusEx(&memory) && total > memory.ullTotalPhys) {
        return refusal(fmt::format("the machine has {} MiB", memory.ullTotalPhys >> 20));
    }

    // A process may lock no more than the minimum of its working set, at first 200 KiB.
    const HANDLE process = GetCurrentProcess();
    SIZE_T least = 0;
    SIZE_T most = 0;
    const uint64_t growth = total + spare_bytes;
    if (!GetProcessWorkingSetSize(process, &least, &most) ||
        !SetProcessWorkingSetSize(process, least + growth, most + growth)) {
        return refusal("the working set cannot grow so far: " + win32::error_text() +
                       "; close other programs, or use a smaller model or -c");
    }

    uint64_t done = 0;
    for (const Bytes &piece : pieces) {
        // Or the lock would bring a mapped file in by small reads, one after the other.
        WIN32_MEMORY_RANGE_ENTRY range{address_of(piece), piece.size()};
        PrefetchVirtualMemory(process, 1, &range, 0);
        if (const DWORD error = VirtualLock(address_of(piece), piece.size()) ? 0 : GetLastError();
            error != 0 && !is_gone(piece)) {
            for (const Bytes locked : std::span(std::as_const(pieces).data(), &piece)) {
                VirtualUnlock(address_of(locked), locked.size());
            }
            SetProcessWorkingSetSize(process, least, most);
            return refusal(win32::error_text(error));
        }
        progress(done += piece.size(), total);
    }
    return std::nullopt;
}

} // namespace backplane
