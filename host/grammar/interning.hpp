// Storage for values that are kept once and then known by their number.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <span>
#include <vector>

namespace backplane::grammar {

inline uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15;
    return hash ^ (hash >> 29);
}

// A hash table of numbers. The values that they stand for are the caller's.
class InternTable {
public:
    static constexpr uint32_t absent = UINT32_MAX;

    // Returns the number under `hash` for which `is_wanted` holds, or `absent`.
    template <class Predicate>
    uint32_t find(uint64_t hash, Predicate is_wanted) const {
        const auto key = static_cast<uint32_t>(hash);
        for (size_t at = key & mask(); slots_[at].number != absent; at = (at + 1) & mask()) {
            if (slots_[at].key == key && is_wanted(slots_[at].number)) {
                return slots_[at].number;
            }
        }
        return absent;
    }

    void insert(uint64_t hash, uint32_t number) {
        if (++count_ * 2 > slots_.size()) {
            std::vector<Slot> old(slots_.size() * 2);
            old.swap(slots_);
            for (const Slot slot : old) {
                if (slot.number != absent) {
                    place(slot);
                }
            }
        }
        place({static_cast<uint32_t>(hash), number});
    }

    size_t bytes() const { return slots_.size() * sizeof(Slot); }

private:
    struct Slot {
        uint32_t key = 0;
        uint32_t number = absent;
    };

    size_t mask() const { return slots_.size() - 1; }

    void place(Slot slot) {
        size_t at = slot.key & mask();
        while (slots_[at].number != absent) {
            at = (at + 1) & mask();
        }
        slots_[at] = slot;
    }

    std::vector<Slot> slots_ = std::vector<Slot>(64);
    size_t count_ = 0;
};

// Keeps arrays of plain values at addresses that never change, and frees them all at once.
class Arena {
public:
    template <class T>
    std::span<T> keep(std::span<const T> values) {
        if (values.empty()) {
            return {};
        }
        bytes_ += values.size_bytes();
        T *copy = static_cast<T *>(memory_.allocate(values.size_bytes(), alignof(T)));
        std::uninitialized_copy(values.begin(), values.end(), copy);
        return {copy, values.size()};
    }

    size_t bytes() const { return bytes_; }

private:
    std::pmr::monotonic_buffer_resource memory_{std::pmr::new_delete_resource()};
    size_t bytes_ = 0;
};

} // namespace backplane::grammar
