// A fixed number of threads that run tasks in the order of their arrival.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace backplane::server {

class WorkerPool {
public:
    // A task handles its own errors. One that throws ends the process.
    using Task = std::function<void()>;

    // Throws std::system_error if a thread cannot start.
    explicit WorkerPool(size_t threads);

    // Runs the tasks that are left.
    ~WorkerPool() { stop(); }

    WorkerPool(const WorkerPool &) = delete;
    WorkerPool &operator=(const WorkerPool &) = delete;

    void post(Task task);

    // Waking a thread is a system call. A caller with many tasks adds them all, and then wakes the
    // pool once; its threads wake each other.
    void add(Task task);
    void wake();

private:
    void work();
    void stop();

    std::mutex mutex_; // guards the tasks and the flag
    std::condition_variable changed_;
    std::deque<Task> tasks_;
    bool is_stopping_ = false;
    std::vector<std::thread> threads_;
};

} // namespace backplane::server
