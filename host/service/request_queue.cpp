#include "request_queue.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace backplane {

RequestQueue::Expectation::Expectation(RequestQueue &queue, std::chrono::milliseconds max_wait)
    : queue_(queue) {
    const std::lock_guard lock(queue_.mutex_);
    ++queue_.expected_;
    queue_.max_wait_for_expected_ = max_wait;
}

RequestQueue::Expectation::~Expectation() {
    const std::lock_guard lock(queue_.mutex_);
    if (--queue_.expected_ == 0) {
        queue_.changed_.notify_all();
    }
}

RequestQueue::RequestQueue(Engine &engine, std::function<bool(int32_t)> ends_turn, size_t capacity)
    : engine_(engine), capacity_(capacity), scheduler_(engine, std::move(ends_turn)) {}

std::vector<RequestQueue::Ticket> RequestQueue::add(std::vector<GenerationRequest> requests) {
    for (const GenerationRequest &request : requests) {
        engine_.check_prompt(request.prompt);
    }
    const std::lock_guard lock(mutex_);
    if (status_.closed) {
        std::rethrow_exception(status_.closed);
    }
    if (requests.size() > capacity_ - places_taken_) {
        throw QueueFull(fmt::format("the queue of {} is full; try again later", capacity_));
    }

    // A failed allocation must not leave an entry that never reaches the scheduler.
    std::vector<Ticket> tickets;
    std::map<Ticket, Entry> added;
    for (GenerationRequest &request : requests) {
        const Ticket ticket = tickets.emplace_back(next_ticket_++);
        added[ticket].on_end = std::exchange(
            request.on_end, [this, ticket](const Outcome &outcome) { end(ticket, outcome); });
    }
    if (const size_t size = arrivals_.size() + requests.size(); size > arrivals_.capacity()) {
        arrivals_.reserve(2 * size);
    }
    for (size_t i = 0; i < requests.size(); ++i) {
        arrivals_.push_back({tickets[i], tickets[0], &added[tickets[i]], std::move(requests[i])});
    }
    entries_.merge(added);
    places_taken_ += requests.size();
    changed_.notify_all();
    return tickets;
}

void RequestQueue::cancel(std::span<const Ticket> tickets) {
    const std::lock_guard lock(mutex_);
    for (const Ticket ticket : tickets) {
        const auto entry = entries_.find(ticket);
        if (entry != entries_.end() && !std::exchange(entry->second.is_cancelled, true)) {
            --places_taken_;
            cancellations_.push_back(ticket);
        }
    }
}

void RequestQueue::work_until(const std::function<bool()> &is_done) {
    std::unique_lock lock(mutex_);
    while (!is_done()) {
        if (is_stepping_ || entries_.empty()) {
            changed_.wait(lock);
            continue;
        }
        is_stepping_ = true;
        if (status_.closed) {
            fail_all(lock);
        } else {
            step(lock);
        }
        is_stepping_ = false;
        changed_.notify_all();
    }
}

void RequestQueue::start_thread(std::function<void()> after_events,
                                std::function<void(const QueueClosed &)> on_closed,
                                std::shared_ptr<TurnLock> turns) {
    turns_ = std::move(turns);
    after_events_ = std::move(after_events);
    thread_ = std::thread([this, on_closed = std::move(on_closed)] {
        work_until([this] { return status_.closed && entries_.empty(); });
        try {
            std::rethrow_exception(status().closed);
        } catch (const QueueClosed &closed) {
            if (on_closed) {
                on_closed(closed);
            }
        }
    });
}

void RequestQueue::close() {
    const std::lock_guard lock(mutex_);
    if (!status_.closed) {
        status_.closed = std::make_exception_ptr(QueueClosed("the model is stopping", nullptr));
    }
    changed_.notify_all();
}

void RequestQueue::stop() {
    close();
    if (thread_.joinable()) {
        thread_.join();
    }
    work_until([this] { return entries_.empty() && !is_stepping_; });
}

RequestQueue::Status RequestQueue::status() const {
    const std::lock_guard lock(mutex_);
    Status status = status_;
    // The scheduler learns of arrivals and cancellations only between steps.
    status.load.running = std::min(status.load.running, places_taken_);
    status.load.waiting = places_taken_ - status.load.running;
    return status;
}

// The lock is released whenever a handler may be called.
void RequestQueue::step(std::unique_lock<std::mutex> &lock) {
    std::exception_ptr closed;
    try {
        if (expected_ != 0 && scheduler_.is_idle()) {
            changed_.wait_for(lock, max_wait_for_expected_, [this] { return expected_ == 0; });
        }
        update_scheduler(lock);
        step_scheduler();
        const Scheduler::Load load = scheduler_.load();
        lock.lock();
        status_.load = load;
        lock.unlock();
        announce_events();

        // Nobody would come back for a step that was submitted ahead of the last answer's end.
        while (load.running + load.waiting == 0 && !scheduler_.is_idle()) {
            step_scheduler();
        }
    } catch (const std::bad_alloc &) {
        closed = std::make_exception_ptr(
            QueueClosed("there is no memory for a step", std::current_exception()));
    } catch (const std::exception &error) {
        closed = std::make_exception_ptr(QueueClosed(error.what(), std::current_exception()));
    } catch (...) {
        closed = std::make_exception_ptr(
            QueueClosed("a plugin threw an exception", std::current_exception()));
    }
    if (!lock) {
        lock.lock();
    }
    if (closed) {
        status_.closed = closed;
    }
}

// Hands the scheduler what has come since the last step, and returns without the lock.
void RequestQueue::update_scheduler(std::unique_lock<std::mutex> &lock) {
    std::vector<Arrival> arrivals = std::exchange(arrivals_, {});
    const std::vector<Ticket> cancellations = std::exchange(cancellations_, {});
    lock.unlock();

    // Once one request has failed for lack of memory, those that came with it get none either.
    Outcome failure;
    for (Arrival &arrival : arrivals) {
        failure.error = arrival.ticket == arrival.first ? nullptr : failure.error;
        try {
            if (!failure.error) {
                arrival.entry->scheduled = scheduler_.add(std::move(arrival.request));
            }
        } catch (const std::exception &) {
            failure.error = std::current_exception();
        }
        if (failure.error) {
            end(arrival.ticket, failure);
        }
    }
    for (const Ticket ticket : cancellations) {
        lock.lock();
        const auto entry = entries_.find(ticket);
        const bool has_ended = entry == entries_.end();
        lock.unlock();
        if (!has_ended) {
            scheduler_.cancel(entry->second.scheduled);
        }
    }
}

void RequestQueue::step_scheduler() {
    const auto turn = turns_ ? std::unique_lock(*turns_) : std::unique_lock<TurnLock>();
    scheduler_.step();
}

void RequestQueue::announce_events() {
    if (after_events_) {
        after_events_();
    }
}

void RequestQueue::fail_all(std::unique_lock<std::mutex> &lock) {
    const std::map<Ticket, Entry> unfinished = std::exchange(entries_, {});
    const Outcome outcome{.error = status_.closed};
    arrivals_.clear();
    places_taken_ = 0;
    lock.unlock();
    for (const auto &[ticket, entry] : unfinished) {
        entry.on_end(outcome);
    }
    announce_events();
    lock.lock();
}

// The request's place is free, and its tokens are counted, before its client hears of the end.
void RequestQueue::end(Ticket ticket, const Outcome &outcome) {
    std::unique_lock lock(mutex_);
    const auto node = entries_.extract(ticket);
    places_taken_ -= node.mapped().is_cancelled ? 0 : 1;
    status_.load = scheduler_.load();
    lock.unlock();
    node.mapped().on_end(outcome);
}

} // namespace backplane
