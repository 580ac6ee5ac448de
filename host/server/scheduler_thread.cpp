#include "scheduler_thread.hpp"

#include <chrono>

#include <fmt/core.h>

#include "log.hpp"

namespace backplane::server {

SchedulerThread::SchedulerThread(Engine &engine, std::function<bool(int32_t)> ends_turn,
                                 size_t capacity)
    : engine_(engine), capacity_(capacity), scheduler_(engine, std::move(ends_turn)),
      thread_([this] { run(); }) {}

std::vector<SchedulerThread::Ticket> SchedulerThread::add(std::vector<GenerationRequest> requests) {
    try {
        for (const GenerationRequest &request : requests) {
            engine_.check_prompt(request.prompt);
        }
    } catch (const std::invalid_argument &error) {
        throw ApiError(400, error.what());
    }

    const std::lock_guard lock(mutex_);
    if (status_.refusal) {
        throw ApiError(*status_.refusal);
    }
    if (open_.size() + requests.size() > capacity_) {
        throw ApiError(429, fmt::format("the queue of {} is full; try again later", capacity_), {},
                       "queue_full");
    }
    std::vector<Ticket> tickets;
    for (GenerationRequest &request : requests) {
        const Ticket ticket = tickets.emplace_back(next_ticket_++);
        Open &open = open_[ticket];
        open.on_end = std::move(request.on_end);
        watch(request, ticket);
        open.request = std::move(request);
    }
    has_news_.notify_one();
    return tickets;
}

void SchedulerThread::cancel(std::span<const Ticket> tickets) {
    const std::lock_guard lock(mutex_);
    for (const Ticket ticket : tickets) {
        if (const auto node = open_.extract(ticket); node && !node.mapped().request) {
            cancelled_.push_back(node.mapped().scheduled);
        }
    }
}

void SchedulerThread::stop() {
    {
        const std::lock_guard lock(mutex_);
        status_.refusal.emplace(503, "the server is stopping", "", "stopping");
    }
    has_news_.notify_one();
    if (thread_.joinable()) {
        thread_.join();
    }
}

SchedulerThread::Status SchedulerThread::status() const {
    const std::lock_guard lock(mutex_);
    Status status = status_;
    // Counted from here, since the scheduler learns of requests only between steps.
    status.load.running = std::min(status.load.running, open_.size());
    status.load.waiting = open_.size() - status.load.running;
    return status;
}

void SchedulerThread::run() {
    try {
        while (exchange_with_clients()) {
            scheduler_.step();
        }
    } catch (const std::exception &error) {
        log_error(error.what());
        const std::lock_guard lock(mutex_);
        status_.refusal.emplace(503, fmt::format("{}; restart the server", error.what()), "",
                                "device_failed");
    }

    std::unique_lock lock(mutex_);
    const std::map<Ticket, Open> unfinished = std::exchange(open_, {});
    const ApiError refusal = *status_.refusal;
    lock.unlock();
    for (const auto &[ticket, open] : unfinished) {
        open.on_end({.error = std::make_exception_ptr(refusal)});
    }
}

// Waits until there is work. False if the thread is to end.
bool SchedulerThread::exchange_with_clients() {
    std::unique_lock lock(mutex_);
    const std::vector<Scheduler::Ticket> cancelled = std::exchange(cancelled_, {});
    lock.unlock();
    for (const Scheduler::Ticket ticket : cancelled) {
        scheduler_.cancel(ticket);
    }

    lock.lock();
    status_.load = scheduler_.load();
    has_news_.wait(lock, [this] {
        return status_.refusal || !scheduler_.is_idle() || first_unscheduled_ != next_ticket_;
    });
    const Ticket first = std::exchange(first_unscheduled_, next_ticket_);
    for (auto entry = open_.lower_bound(first); entry != open_.end(); ++entry) {
        Open &open = entry->second;
        open.scheduled = scheduler_.add(*std::exchange(open.request, std::nullopt));
    }
    return !status_.refusal;
}

void SchedulerThread::watch(GenerationRequest &request, Ticket ticket) {
    using Clock = std::chrono::steady_clock;
    request.on_end = [this, ticket](const Outcome &outcome) { end(ticket, outcome); };
    request.on_token = [this, own = std::move(request.on_token), arrival = Clock::now(),
                        is_first = true](int32_t token, const Prediction &prediction) mutable {
        if (std::exchange(is_first, false)) {
            const std::lock_guard lock(mutex_);
            ++status_.first_tokens;
            status_.first_token_seconds +=
                std::chrono::duration<double>(Clock::now() - arrival).count();
        }
        return own(token, prediction);
    };
}

// Its place is free, and it is counted, before its client can tell that it has ended.
void SchedulerThread::end(Ticket ticket, const Outcome &outcome) {
    std::unique_lock lock(mutex_);
    const auto node = open_.extract(ticket);
    status_.load = scheduler_.load();
    lock.unlock();
    if (node) {
        node.mapped().on_end(outcome);
    }
}

} // namespace backplane::server
