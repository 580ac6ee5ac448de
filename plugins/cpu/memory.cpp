#include "memory.hpp"

#include <string>
#include <utility>

#include <sys/mman.h>

#include "backplane/adapter.hpp"

namespace backplane::cpu {

Memory::Memory(size_t bytes, Use use) : size_(bytes) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (use == Use::kSparse ? MAP_NORESERVE : 0);
    data_ = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (data_ == MAP_FAILED) {
        throw plugin::Failure(BP_OUT_OF_MEMORY,
                              "the system refused " +
                                  std::to_string(divide_up<size_t>(bytes, 1 << 20)) +
                                  " MiB of memory");
    }
    madvise(data_, bytes, use == Use::kWhole ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

Memory::~Memory() {
    if (data_) {
        munmap(data_, size_);
    }
}

Memory::Memory(Memory &&other) noexcept
    : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}

Memory &Memory::operator=(Memory &&other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
}

void Memory::reserve(size_t bytes) {
    if (bytes > size_) {
        *this = Memory(bytes, Use::kSparse);
    }
}

} // namespace backplane::cpu
