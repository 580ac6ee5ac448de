// Lets any number of threads share one scheduler.
#pragma once

#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <stdexcept>
#include <thread>

#include "scheduler.hpp"
#include "turn_lock.hpp"

namespace backplane {

// There is no place for a request now, but there may be later.
struct QueueFull : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// The queue serves no request any more, because it was stopped or a device has failed.
struct QueueClosed : std::runtime_error {
    QueueClosed(const std::string &message, std::exception_ptr failure)
        : std::runtime_error(message), device_failure(std::move(failure)) {}

    std::exception_ptr device_failure; // null if the queue was stopped
};

// Steps are run by the threads that are inside `work_until`, one at a time, and the handlers of a
// request are called by whichever runs the step. A caller that waits for its answer anyway lends
// its own thread, so no token has to cross from one thread to another. A server calls
// `start_thread`.
class RequestQueue {
public:
    using Ticket = uint64_t;

    struct Status {
        Scheduler::Load load;
        std::exception_ptr closed; // a QueueClosed, once requests are refused
    };

    // Tells the queue, for as long as it lives, that a request is being prepared. An idle model
    // waits up to `max_wait` for it, so that requests that arrive together start in one step.
    class Expectation {
    public:
        Expectation(RequestQueue &queue, std::chrono::milliseconds max_wait);
        ~Expectation();

        Expectation(const Expectation &) = delete;
        Expectation &operator=(const Expectation &) = delete;

    private:
        RequestQueue &queue_;
    };

    // At most `capacity` requests run or wait at once.
    RequestQueue(Engine &engine, std::function<bool(int32_t)> ends_turn, size_t capacity);
    ~RequestQueue() { stop(); }

    RequestQueue(const RequestQueue &) = delete;
    RequestQueue &operator=(const RequestQueue &) = delete;

    // Takes all of the requests, or throws QueueFull, QueueClosed, or std::invalid_argument for a
    // prompt. Each request must have `on_end`, which is called exactly once.
    std::vector<Ticket> add(std::vector<GenerationRequest> requests);

    // Frees the places of these requests at once, and ends them before the next step.
    void cancel(std::span<const Ticket> tickets);

    // Runs steps, or waits while another thread does, until `is_done` returns true. That is asked
    // after each step, and may not use the queue.
    void work_until(const std::function<bool()> &is_done);

    // Starts a thread that runs steps until the queue closes. It calls `after_events` once it has
    // called the handlers of a step, and `on_closed` when it has ended the last request. Models
    // that share a session give its `turns`, which each holds for a whole step.
    void start_thread(std::function<void()> after_events = {},
                      std::function<void(const QueueClosed &)> on_closed = {},
                      std::shared_ptr<TurnLock> turns = {});

    // Closes the queue. After the step in progress, every request ends with QueueClosed.
    void close();

    // Closes the queue, and waits until every request has ended.
    void stop();

    size_t capacity() const { return capacity_; }
    Status status() const;

private:
    // A request that has not ended.
    struct Entry {
        std::function<void(const Outcome &)> on_end;
        Scheduler::Ticket scheduled = 0; // valid once the scheduler has the request
        bool is_cancelled = false;
    };

    struct Arrival {
        Ticket ticket;
        Ticket first; // of the requests that were added with it
        Entry *entry;
        GenerationRequest request;
    };

    void step(std::unique_lock<std::mutex> &lock);
    void update_scheduler(std::unique_lock<std::mutex> &lock);
    void step_scheduler();
    void announce_events();
    void fail_all(std::unique_lock<std::mutex> &lock);
    void end(Ticket ticket, const Outcome &outcome);

    const Engine &engine_;
    const size_t capacity_;
    Scheduler scheduler_;                // used only by the thread that has set `is_stepping_`
    std::function<void()> after_events_; // likewise
    std::shared_ptr<TurnLock> turns_;    // likewise; may be null

    mutable std::mutex mutex_; // guards what follows
    std::condition_variable changed_;
    bool is_stepping_ = false;
    std::map<Ticket, Entry> entries_;
    size_t places_taken_ = 0; // by the entries that are not cancelled
    Ticket next_ticket_ = 0;
    std::vector<Arrival> arrivals_;     // since the last step began
    std::vector<Ticket> cancellations_; // likewise
    size_t expected_ = 0;
    std::chrono::milliseconds max_wait_for_expected_{0};
    Status status_;

    std::thread thread_;
};

} // namespace backplane
