// The threads of a session. They all walk through the same job, and meet after each stage of it.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

#include "read_ahead.hpp"

namespace backplane::cpu {

// A number that threads wait on to change. They spin first, since the next stage or token is
// usually microseconds away, and then sleep.
class Signal {
public:
    uint32_t value() const { return value_.load(std::memory_order_acquire); }
    void advance();
    void wait_past(uint32_t seen) const;

private:
    alignas(64) std::atomic<uint32_t> value_ = 0;
};

// Where the share of worker `owner` begins, of `count` tasks.
inline uint32_t share_start(uint32_t owner, uint32_t count, uint32_t workers) {
    return static_cast<uint32_t>(uint64_t{owner} * count / workers);
}

class ThreadPool;

class alignas(64) Worker {
public:
    uint32_t index() const { return index_; }

    // The stages of a step of few tokens last microseconds. Between these calls the worker reads
    // ahead while it waits, and does not help with shares that are nearly done anyway.
    void begin_short_step(ReadAhead &read_ahead) { read_ahead_ = &read_ahead; }
    void end_step() { read_ahead_ = nullptr; }

    // One stage: calls body(task) once for each task below `count`, on some worker, and returns
    // when all are done. Every worker must make the same calls.
    //
    // Each has a contiguous share, so that its reads of memory are too. One that finishes early
    // helps the others, which evens out slow cores and interruptions.
    template <class Body>
    void share(uint32_t count, Body body) {
        for (uint32_t task = first_task(count); task != count; task = next_task(count)) {
            body(task);
        }
        end_stage();
    }

private:
    friend class ThreadPool;

    uint32_t first_task(uint32_t count);
    uint32_t next_task(uint32_t count);
    void end_stage();

    ThreadPool *pool_ = nullptr;
    ReadAhead *read_ahead_ = nullptr; // only in a short step
    uint32_t index_ = 0;
    uint32_t stage_ = 0;
    uint32_t shares_emptied_ = 0; // in this stage, starting with its own

    // Tasks taken from this worker's share. Stages alternate, so that one counter can be reset
    // while others may still use the other.
    alignas(64) std::atomic<uint32_t> taken_[2] = {};
};

class ThreadPool {
public:
    explicit ThreadPool(uint32_t size);
    ~ThreadPool();
    ThreadPool(const ThreadPool &) = delete;
    ThreadPool &operator=(const ThreadPool &) = delete;

    uint32_t size() const { return static_cast<uint32_t>(workers_.size()); }

    // Runs the job on every worker, of which the caller is the first. The job must not throw.
    void run(const std::function<void(Worker &)> &job);

private:
    friend class Worker;

    void serve(Worker &worker);
    void meet(ReadAhead *read_ahead = nullptr);
    void stop();

    std::vector<Worker> workers_;
    std::vector<std::thread> threads_;
    const std::function<void(Worker &)> *job_ = nullptr; // null tells the threads to end
    Signal started_;
    Signal met_;
    alignas(64) std::atomic<uint32_t> arrived_ = 0;
};

} // namespace backplane::cpu
