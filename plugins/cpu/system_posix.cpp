#include "system.hpp"

#include <algorithm>
#include <cerrno>

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace backplane::cpu {

void *take_pages(size_t bytes, Memory::Use use) {
    const bool is_sparse = use == Memory::Use::kSparse;
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (is_sparse ? MAP_NORESERVE : 0);
    void *pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (pages == MAP_FAILED) {
        return nullptr;
    }
    madvise(pages, bytes, is_sparse ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
    return pages;
}

void return_pages(void *pages, size_t bytes) {
    munmap(pages, bytes);
}

// Linux cuts each request to a device's read-ahead, which is seldom less than one piece.
void request_pages(const void *first, size_t bytes) {
    static const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
    const uintptr_t piece = std::max<uintptr_t>(128 << 10, page);
    const uintptr_t end = reinterpret_cast<uintptr_t>(first) + bytes;
    for (uintptr_t at = (end - bytes) / page * page; at < end; at += piece) {
        madvise(reinterpret_cast<void *>(at), std::min(piece, end - at), MADV_WILLNEED);
    }
}

void sleep_while_equal(const std::atomic<uint32_t> &value, uint32_t seen) {
    value.wait(seen);
}

void wake_sleepers(std::atomic<uint32_t> &value) {
    value.notify_all();
}

std::error_code request_tile_state() {
#ifdef __x86_64__
    constexpr long kRequestPermission = 0x1023; // ARCH_REQ_XCOMP_PERM, which older headers lack
    constexpr long kTileData = 18;
    if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) {
        return {errno, std::generic_category()};
    }
    return {};
#else
    return std::make_error_code(std::errc::not_supported);
#endif
}

} // namespace backplane::cpu
