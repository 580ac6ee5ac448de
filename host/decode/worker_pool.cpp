#include "worker_pool.hpp"

#include <algorithm>
#include <chrono>

namespace backplane {
namespace {

// Waking a thread takes about this long.
constexpr std::chrono::microseconds wake_time(50);

constexpr size_t max_workers = 15;

} // namespace

WorkerPool::~WorkerPool() {
    {
        const std::lock_guard lock(mutex_);
        is_stopping_ = true;
    }
    has_tasks_.notify_all();
    std::ranges::for_each(threads_, &std::thread::join);
}

void WorkerPool::run(size_t count, const std::function<void(size_t)> &task) {
    const auto begun = std::chrono::steady_clock::now();
    std::unique_lock lock(mutex_);
    task_ = &task;
    count_ = count;
    started_ = finished_ = 0;
    for (bool has_called = false; started_ < count_;) {
        if (!has_called && count_ - started_ > 1 &&
            std::chrono::steady_clock::now() - begun > wake_time) {
            has_called = true;
            call_workers();
        }
        run_next(lock);
    }
    is_done_.wait(lock, [this] { return finished_ == count_; });
}

// Half of the hardware's threads are left to the rest of the program.
void WorkerPool::call_workers() {
    static const size_t limit =
        std::clamp<size_t>(std::thread::hardware_concurrency() / 2, 1, max_workers);
    has_tasks_.notify_all();
    try {
        while (threads_.size() < std::min(limit, count_ - started_ - 1)) {
            threads_.emplace_back(&WorkerPool::work, this);
        }
    } catch (const std::exception &) {
        return; // Without more threads the tasks only take longer.
    }
}

void WorkerPool::work() {
    std::unique_lock lock(mutex_);
    while (!is_stopping_) {
        if (started_ < count_) {
            run_next(lock);
        } else {
            has_tasks_.wait(lock);
        }
    }
}

void WorkerPool::run_next(std::unique_lock<std::mutex> &lock) {
    const size_t index = started_++;
    lock.unlock();
    (*task_)(index);
    lock.lock();
    if (++finished_ == count_) {
        is_done_.notify_one();
    }
}

} // namespace backplane
