// Spreads small tasks over threads, which start only once the caller alone proves too slow.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace backplane {

class WorkerPool {
public:
    WorkerPool() = default;
    ~WorkerPool();

    WorkerPool(const WorkerPool &) = delete;
    WorkerPool &operator=(const WorkerPool &) = delete;

    // Calls `task` for each index below `count`, and returns when all calls have. The caller takes
    // part. A task may not throw.
    void run(size_t count, const std::function<void(size_t index)> &task);

private:
    void call_workers();
    void work();
    void run_next(std::unique_lock<std::mutex> &lock);

    std::mutex mutex_; // guards all but the threads
    std::condition_variable has_tasks_;
    std::condition_variable is_done_;
    const std::function<void(size_t)> *task_ = nullptr;
    size_t count_ = 0;
    size_t started_ = 0;
    size_t finished_ = 0;
    bool is_stopping_ = false;
    std::vector<std::thread> threads_;
};

} // namespace backplane
