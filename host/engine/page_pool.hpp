// The pages of one group of caches, with a count of each one's holders.
#pragma once

#include <cstdint>
#include <functional>
#include <queue>
#include <vector>

namespace backplane {

// The lowest page that is free goes first, so that memory is touched only when it is needed.
class PagePool {
public:
    explicit PagePool(uint32_t size) : size_(size) {}

    uint32_t size() const { return size_; }
    size_t free_count() const { return size_ - holders_.size() + returned_.size(); }
    bool is_shared(uint32_t page) const { return holders_[page] > 1; }

    // One must be free.
    uint32_t take() {
        if (returned_.empty()) {
            holders_.push_back(1);
            return static_cast<uint32_t>(holders_.size() - 1);
        }
        const uint32_t page = returned_.top();
        returned_.pop();
        holders_[page] = 1;
        return page;
    }

    void share(uint32_t page) { ++holders_[page]; }

    void release(uint32_t page) {
        if (--holders_[page] == 0) {
            returned_.push(page);
        }
    }

private:
    uint32_t size_;
    std::vector<uint32_t> holders_; // of every page that was ever taken
    std::priority_queue<uint32_t, std::vector<uint32_t>, std::greater<>> returned_;
};

} // namespace backplane
