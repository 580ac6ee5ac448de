#include "memory_reserve.hpp"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <new>

namespace backplane::server {
namespace {

// This is enough to destroy the largest document that a body may hold.
constexpr size_t reserve_bytes = 128 << 20;

std::atomic<void *> reserve = nullptr;
std::atomic<bool> lacks_reserve = false;
std::terminate_handler usual_terminate = nullptr;

[[noreturn]] void free_reserve_and_throw() {
    std::free(reserve.exchange(nullptr));
    lacks_reserve = true;
    throw std::bad_alloc();
}

void exit_if_out_of_memory() {
    if (lacks_reserve) {
        std::fputs("error: the server is out of memory; give it more, or lower --max-queue\n",
                   stderr);
        std::_Exit(EXIT_FAILURE);
    }
    usual_terminate();
}

} // namespace

void keep_memory_reserve() {
    reserve = std::malloc(reserve_bytes);
    std::set_new_handler(free_reserve_and_throw);
    usual_terminate = std::set_terminate(exit_if_out_of_memory);
}

void restore_memory_reserve() {
    if (!lacks_reserve) {
        return;
    }
    // The reserve must not take the last memory there is, so as much again has to be free.
    if (void *twice = std::malloc(2 * reserve_bytes)) {
        std::free(reserve.exchange(std::realloc(twice, reserve_bytes)));
        lacks_reserve = false;
    }
}

} // namespace backplane::server
