// A mutex that threads get in the order in which they asked for it, and that its holder may lock
// again. With a plain one, a thread that runs step after step could keep the others out for good.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>

namespace backplane {

class TurnLock {
public:
    void lock() {
        std::unique_lock guard(mutex_);
        if (depth_ == 0 || holder_ != std::this_thread::get_id()) {
            const uint64_t turn = next_turn_++;
            changed_.wait(guard, [&] { return current_turn_ == turn; });
            holder_ = std::this_thread::get_id();
        }
        ++depth_;
    }

    void unlock() {
        const std::lock_guard guard(mutex_);
        if (--depth_ == 0) {
            ++current_turn_;
            changed_.notify_all();
        }
    }

private:
    std::mutex mutex_; // guards what follows
    std::condition_variable changed_;
    uint64_t next_turn_ = 0;
    uint64_t current_turn_ = 0;
    std::thread::id holder_;
    uint32_t depth_ = 0;
};

} // namespace backplane
