// A scheduler that steps on a thread of its own, and takes requests from any other.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "api_error.hpp"
#include "scheduler.hpp"

namespace backplane::server {

class SchedulerThread {
public:
    using Ticket = uint64_t;

    struct Status {
        Scheduler::Load load;
        uint64_t first_tokens = 0;
        double first_token_seconds = 0;  // summed, from `add`
        std::optional<ApiError> refusal; // of all requests, once the device has failed or we stop
    };

    // At most `capacity` requests run or wait at once.
    SchedulerThread(Engine &engine, std::function<bool(int32_t)> ends_turn, size_t capacity);
    ~SchedulerThread() { stop(); }

    SchedulerThread(const SchedulerThread &) = delete;
    SchedulerThread &operator=(const SchedulerThread &) = delete;

    // Takes all, or throws an ApiError. Their handlers are called on the scheduler's thread, and
    // each must have `on_end`.
    std::vector<Ticket> add(std::vector<GenerationRequest> requests);

    // The handlers may still be called during the step that is under way.
    void cancel(std::span<const Ticket> tickets);

    // Ends every request with an error, after the step that is under way.
    void stop();

    size_t capacity() const { return capacity_; }
    Status status() const;

private:
    // A request that has not ended.
    struct Open {
        std::function<void(const Outcome &)> on_end;
        std::optional<GenerationRequest> request; // until the scheduler has it
        Scheduler::Ticket scheduled = 0;
    };

    void run();
    bool exchange_with_clients();
    void watch(GenerationRequest &request, Ticket ticket);
    void end(Ticket ticket, const Outcome &outcome);

    const Engine &engine_;
    const size_t capacity_;
    Scheduler scheduler_; // the thread's alone

    mutable std::mutex mutex_; // guards what follows
    std::condition_variable has_news_;
    std::map<Ticket, Open> open_;
    Ticket next_ticket_ = 0;
    Ticket first_unscheduled_ = 0;
    std::vector<Scheduler::Ticket> cancelled_;
    Status status_;

    std::thread thread_;
};

} // namespace backplane::server
