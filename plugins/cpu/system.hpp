// The operating system's pages, and its way to put a thread to sleep.
#pragma once

#include <atomic>
#include <cstdint>

#include "memory.hpp"

namespace backplane::cpu {

// Null if they are refused.
void *take_pages(size_t bytes, Memory::Use use);
void return_pages(void *pages, size_t bytes);

void sleep_while_equal(const std::atomic<uint32_t> &value, uint32_t seen);
void wake_sleepers(std::atomic<uint32_t> &value);

} // namespace backplane::cpu
