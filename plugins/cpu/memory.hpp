// Memory straight from the operating system: zeroed, aligned, and resident only once touched.
#pragma once

#include <cstddef>

#include "backplane/adapter.hpp"

namespace backplane::cpu {

using plugin::divide_up;
using plugin::round_up;

class Memory {
public:
    enum class Use {
        kWhole,  // all of it will be touched, so huge pages waste nothing
        kSparse, // only what is touched should count
    };

    Memory() = default;
    Memory(size_t bytes, Use use);
    ~Memory();
    Memory(Memory &&other) noexcept;
    Memory &operator=(Memory &&other) noexcept;

    template <class Element = std::byte>
    Element *data() const {
        return static_cast<Element *>(data_);
    }

    size_t size() const { return size_; }

    // Makes it at least this large, for sparse use. The contents are not kept.
    void reserve(size_t bytes);

private:
    void *data_ = nullptr;
    size_t size_ = 0;
};

} // namespace backplane::cpu
