#include "memory.hpp"

#include <string>
#include <utility>

#include "backplane/adapter.hpp"
#include "system.hpp"

namespace backplane::cpu {

Memory::Memory(size_t bytes, Use use) : data_(take_pages(bytes, use)), size_(bytes) {
    if (!data_) {
        throw plugin::Failure(BP_OUT_OF_MEMORY,
                              "the system refused " +
                                  std::to_string(divide_up<size_t>(bytes, 1 << 20)) +
                                  " MiB of memory");
    }
}

Memory::~Memory() {
    if (data_) {
        return_pages(data_, size_);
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
