// The pages of one group of caches, with a reference count for each.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

namespace backplane {

// The lowest page that is free goes first, so that memory is touched only when it is needed.
class PagePool {
public:
    // No later call allocates, so none can fail half way.
    explicit PagePool(uint32_t size) : size_(size) {
        references_.reserve(size);
        freed_.reserve(size);
    }

    uint32_t size() const { return size_; }
    size_t free_count() const { return size_ - references_.size() + freed_.size(); }
    size_t reusable_count() const { return freed_.size(); } // the free pages that were used before
    bool is_shared(uint32_t page) const { return references_[page] > 1; }

    // At least one page must be free.
    uint32_t take() {
        if (freed_.empty()) {
            references_.push_back(1);
            return static_cast<uint32_t>(references_.size() - 1);
        }
        std::ranges::pop_heap(freed_, std::greater());
        const uint32_t page = freed_.back();
        freed_.pop_back();
        references_[page] = 1;
        return page;
    }

    void share(uint32_t page) { ++references_[page]; }

    void release(uint32_t page) {
        if (--references_[page] == 0) {
            freed_.push_back(page);
            std::ranges::push_heap(freed_, std::greater());
        }
    }

private:
    uint32_t size_;
    std::vector<uint32_t> references_; // of every page that was ever taken
    std::vector<uint32_t> freed_;      // a heap with the lowest on top
};

} // namespace backplane
