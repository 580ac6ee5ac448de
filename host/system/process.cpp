#include <malloc.h>

#include "console.hpp"
#include "process.hpp"

namespace backplane {
namespace {

std::FILE *reserved = nullptr;

} // namespace

std::FILE *results() {
    return reserved ? reserved : stdout;
}

void reserve_standard_output() {
    if (!reserved) {
        reserved = divert_standard_output();
    }
}

void share_one_heap() {
#ifdef M_ARENA_MAX // only glibc has such heaps
    mallopt(M_ARENA_MAX, 1);
#endif
}

} // namespace backplane
