#include "system.hpp"

#include <sys/mman.h>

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

void sleep_while_equal(const std::atomic<uint32_t> &value, uint32_t seen) {
    value.wait(seen);
}

void wake_sleepers(std::atomic<uint32_t> &value) {
    value.notify_all();
}

} // namespace backplane::cpu
