#include "worker_pool.hpp"

namespace backplane::server {

WorkerPool::WorkerPool(size_t threads) {
    try {
        while (threads_.size() < threads) {
            threads_.emplace_back([this] { work(); });
        }
    } catch (...) {
        stop();
        throw;
    }
}

void WorkerPool::post(Task task) {
    add(std::move(task));
    changed_.notify_one();
}

void WorkerPool::add(Task task) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
}

void WorkerPool::wake() {
    std::unique_lock lock(mutex_);
    if (!tasks_.empty()) {
        lock.unlock();
        changed_.notify_one();
    }
}

void WorkerPool::work() {
    for (;;) {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [this] { return is_stopping_ || !tasks_.empty(); });
        if (tasks_.empty()) {
            return;
        }
        const Task task = std::move(tasks_.front());
        tasks_.pop_front();
        const bool has_more = !tasks_.empty();
        lock.unlock();
        if (has_more) {
            changed_.notify_one();
        }
        task();
    }
}

void WorkerPool::stop() {
    {
        const std::lock_guard lock(mutex_);
        is_stopping_ = true;
    }
    changed_.notify_all();
    for (std::thread &thread : threads_) {
        thread.join();
    }
}

} // namespace backplane::server
