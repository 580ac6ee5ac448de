// Asking for memory early, in both halves of the plugin.
#pragma once

#include <cstddef>
#include <cstdint>

namespace backplane::cpu {

constexpr size_t kCacheLine = 64;

// Into the L2 cache, which can wait for more lines at once than the L1: on Zen 4, 4-bit weights
// stream a quarter faster so. The address is only a hint, and may lie outside the object.
//
// GCC 12 drops a call to this as having no effect, unless it is inlined first.
[[gnu::always_inline]] inline void prefetch(const void *base, ptrdiff_t offset) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
    __builtin_prefetch(reinterpret_cast<const char *>(address), /*rw=*/0, /*locality=*/2);
}

} // namespace backplane::cpu
