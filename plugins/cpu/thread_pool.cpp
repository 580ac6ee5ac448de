#include "thread_pool.hpp"

#include <chrono>

#include "kernels.hpp"
#include "system.hpp"

namespace backplane::cpu {
namespace {

// Long enough to span a prefill task or the sampling between two tokens.
constexpr std::chrono::milliseconds kSpinTime{2};

// Some microseconds. Between rounds the core is offered to others: where threads outnumber cores,
// the one that is awaited may need it.
constexpr int kPausesPerRound = 256;

// Looking at the others' counters takes longer than they need for so few short tasks, whose
// weights they have fetched already.
constexpr uint32_t kMaxUnhelpedTasks = 2;

void pause_briefly() {
#ifdef __aarch64__
    asm volatile("isb"); // most cores do nothing for `yield`
#elif defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

// False if there was nothing to fetch.
bool fetch_piece(ReadAhead &read_ahead) {
    const std::span<const std::byte> piece = read_ahead.next_piece();
    for (ptrdiff_t offset = 0; offset < std::ssize(piece); offset += kCacheLine) {
        prefetch(piece.data(), offset);
    }
    return !piece.empty();
}

} // namespace

void Signal::advance() {
    value_.fetch_add(1);
    wake_sleepers(value_);
}

void Signal::wait_past(uint32_t seen) const {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (std::chrono::steady_clock::now() < deadline) {
        for (int i = 0; i < kPausesPerRound; ++i) {
            if (value() != seen) {
                return;
            }
            pause_briefly();
        }
        std::this_thread::yield();
    }
    sleep_while_equal(value_, seen);
}

uint32_t Worker::first_task(uint32_t count) {
    shares_emptied_ = 0;
    return next_task(count);
}

uint32_t Worker::next_task(uint32_t count) {
    const uint32_t size = pool_->size();
    const uint32_t shares = read_ahead_ && count <= kMaxUnhelpedTasks * size ? 1 : size;
    for (; shares_emptied_ < shares; ++shares_emptied_) {
        const uint32_t owner = (index_ + shares_emptied_) % size;
        const uint32_t begin = share_start(owner, count, size);
        const uint32_t end = share_start(owner + 1, count, size);
        std::atomic<uint32_t> &taken = pool_->workers_[owner].taken_[stage_ % 2];

        // Looking first leaves the cache line of an empty share shared.
        if (begin < end && begin + taken.load(std::memory_order_relaxed) < end) {
            const uint32_t task = begin + taken.fetch_add(1, std::memory_order_relaxed);
            if (task < end) {
                return task;
            }
        }
    }
    return count;
}

void Worker::end_stage() {
    ++stage_;
    taken_[stage_ % 2].store(0, std::memory_order_relaxed);
    pool_->meet(read_ahead_);
}

ThreadPool::ThreadPool(uint32_t size) : workers_(size) {
    for (uint32_t index = 0; index < size; ++index) {
        workers_[index].pool_ = this;
        workers_[index].index_ = index;
    }
    try {
        for (uint32_t index = 1; index < size; ++index) {
            threads_.emplace_back([this, index] { serve(workers_[index]); });
        }
    } catch (...) {
        stop();
        throw;
    }
}

ThreadPool::~ThreadPool() {
    stop();
}

void ThreadPool::run(const std::function<void(Worker &)> &job) {
    job_ = &job;
    started_.advance();
    job(workers_[0]);
    meet();
}

void ThreadPool::serve(Worker &worker) {
    for (uint32_t jobs_seen = 0;; ++jobs_seen) {
        started_.wait_past(jobs_seen);
        if (!job_) {
            return;
        }
        (*job_)(worker);
        meet();
    }
}

void ThreadPool::meet(ReadAhead *read_ahead) {
    const uint32_t meetings = met_.value();
    if (arrived_.fetch_add(1, std::memory_order_acq_rel) + 1 == size()) {
        arrived_.store(0, std::memory_order_relaxed);
        met_.advance();
        return;
    }
    while (read_ahead && met_.value() == meetings && fetch_piece(*read_ahead)) {
    }
    met_.wait_past(meetings);
}

void ThreadPool::stop() {
    job_ = nullptr;
    started_.advance();
    for (std::thread &thread : threads_) {
        thread.join();
    }
}

} // namespace backplane::cpu
