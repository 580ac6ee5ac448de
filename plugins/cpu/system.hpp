// The operating system's pages, its way to put a thread to sleep, and its leave to use tiles.
#pragma once

#include <atomic>
#include <cstdint>
#include <system_error>

#include "memory.hpp"

namespace backplane::cpu {

// Null if they are refused.
void *take_pages(size_t bytes, Memory::Use use);
void return_pages(void *pages, size_t bytes);

// Asks for these bytes of a mapped file to be read, and returns without waiting for them.
void request_pages(const void *first, size_t bytes);

void sleep_while_equal(const std::atomic<uint32_t> &value, uint32_t seen);
void wake_sleepers(std::atomic<uint32_t> &value);

// Lets every thread of the process use the tile registers of AMX from now on.
std::error_code request_tile_state();

} // namespace backplane::cpu
