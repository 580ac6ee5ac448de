#include "system.hpp"

#include "backplane/win32.hpp"

namespace backplane::cpu {

// Large pages take a privilege that users do not have, so the use makes no difference.
void *take_pages(size_t bytes, Memory::Use /*use*/) {
    return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void return_pages(void *pages, size_t /*bytes*/) {
    VirtualFree(pages, 0, MEM_RELEASE);
}

// Not std::atomic::wait: where it has no futex, that of libstdc++ 12 can miss its notification.
void request_pages(const void *first, size_t bytes) {
    WIN32_MEMORY_RANGE_ENTRY range{const_cast<void *>(first), bytes};
    PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
}

void sleep_while_equal(const std::atomic<uint32_t> &value, uint32_t seen) {
    while (value.load() == seen) {
        WaitOnAddress(const_cast<std::atomic<uint32_t> *>(&value), &seen, sizeof seen, INFINITE);
    }
}

void wake_sleepers(std::atomic<uint32_t> &value) {
    WakeByAddressAll(&value);
}

// Where Windows has enabled the tiles, it gives them to a thread at their first use.
std::error_code request_tile_state() {
    return {};
}

} // namespace backplane::cpu
