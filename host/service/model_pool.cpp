#include "model_pool.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "embedding_model.hpp"
#include "log.hpp"

namespace backplane {
namespace {

// A longer time counts as no limit, and would overflow the clock.
constexpr ModelPool::Seconds longest_keep_alive = std::chrono::years(10);

bool has_limit(ModelPool::Seconds keep_alive) {
    return keep_alive.count() >= 0 && keep_alive < longest_keep_alive;
}

void add_load(Scheduler::Load &sum, const Scheduler::Load &load) {
    using Load = Scheduler::Load;
    for (const auto gauge : {&Load::running, &Load::waiting, &Load::held_tokens}) {
        sum.*gauge += load.*gauge;
    }
    for (const auto total : {&Load::prompt_tokens, &Load::cached_tokens, &Load::generated_tokens,
                             &Load::computed_tokens, &Load::steps, &Load::preemptions,
                             &Load::drafted_tokens, &Load::accepted_tokens}) {
        sum.*total += load.*total;
    }
}

} // namespace

ModelPool::ModelPool(ModelSource &source, Limits limits, OfferedModel offer,
                     std::unique_ptr<PooledModel> opened)
    : source_(source), limits_(limits), only_model_(offer) {
    opened->load();
    slots_.push_back({std::move(offer), std::move(opened), limits_.keep_alive});
}

void ModelPool::start(std::function<void()> after_events,
                      std::function<void(const QueueClosed &)> on_failure) {
    after_events_ = std::move(after_events);
    on_failure_ = std::move(on_failure);
    for (Slot &slot : slots_) {
        start_steps(slot);
    }
    if (!only_model_ || has_limit(limits_.keep_alive)) {
        thread_ = std::thread([this] { work(); });
    }
}

std::vector<OfferedModel> ModelPool::list() const {
    return only_model_ ? std::vector{*only_model_} : source_.list();
}

OfferedModel ModelPool::find(const std::string &name) const {
    if (only_model_) {
        return *only_model_;
    }
    {
        const Lock lock(mutex_);
        for (const Slot &slot : slots_) {
            if (slot.offer.name == name) {
                return slot.offer;
            }
        }
    }
    return source_.find(name);
}

ModelPool::Lease ModelPool::open(const OfferedModel &offer) {
    {
        const Lock lock(mutex_);
        if (const auto slot = slot_of(offer.name);
            slot != slots_.end() && !slot->is_draining && !closed_) {
            return lease(*slot, slot->keep_alive);
        }
    }
    return source_.open(offer);
}

ModelPool::Ticket ModelPool::acquire(const OfferedModel &offer, std::optional<Seconds> keep_alive,
                                     Handler handler) {
    Lock lock(mutex_);
    const Ticket ticket = next_ticket_++;
    const auto slot = slot_of(offer.name);
    if (const std::exception_ptr closed = closed_) {
        lock.unlock();
        handler(nullptr, closed);
    } else if (slot != slots_.end() && !slot->is_draining && !slot->has_failed) {
        Lease model = lease(*slot, keep_alive);
        lock.unlock();
        handler(std::move(model), nullptr);
    } else {
        waiters_.push_back({ticket, offer, keep_alive, std::move(handler)});
        changed_.notify_all();
    }
    return ticket;
}

void ModelPool::cancel(Ticket ticket) {
    Handler dropped; // It is destroyed after the lock, since it may own anything.
    const Lock lock(mutex_);
    if (const auto waiter = std::ranges::find(waiters_, ticket, &Waiter::ticket);
        waiter != waiters_.end()) {
        dropped = std::move(waiter->handler);
        waiters_.erase(waiter);
        changed_.notify_all();
    }
}

void ModelPool::expire(const std::string &name) {
    const Lock lock(mutex_);
    if (const auto slot = slot_of(name); slot != slots_.end()) {
        slot->keep_alive = Seconds(0);
        changed_.notify_all();
    }
}

std::vector<ModelPool::Resident> ModelPool::residents() const {
    const Lock lock(mutex_);
    std::vector<Resident> result;
    for (const Slot &slot : slots_) {
        const Seconds idle = slot.leases == 0 ? Clock::now() - slot.last_use : Seconds(0);
        if (!has_limit(slot.keep_alive)) {
            result.push_back({slot.offer, slot.model->footprint, slot.leases, std::nullopt});
        } else if (slot.leases != 0 || idle < slot.keep_alive) {
            result.push_back(
                {slot.offer, slot.model->footprint, slot.leases, slot.keep_alive - idle});
        }
    }
    return result;
}

RequestQueue::Status ModelPool::status() const {
    const Lock lock(mutex_);
    RequestQueue::Status sum{past_load_, closed_};
    sum.load.waiting += waiters_.size();
    for (const Slot &slot : slots_) {
        if (slot.model->generator) {
            const RequestQueue::Status own = slot.model->generator->loaded.queue().status();
            add_load(sum.load, own.load);
            sum.closed = only_model_ && own.closed ? own.closed : sum.closed;
        } else if (only_model_ && slot.model->embedder && !sum.closed) {
            sum.closed = slot.model->embedder->loaded.queue().failure();
        }
    }
    return sum;
}

void ModelPool::close() {
    Lock lock(mutex_);
    if (closed_) {
        return;
    }
    closed_ = std::make_exception_ptr(QueueClosed("the models are stopping", nullptr));
    for (const Slot &slot : slots_) {
        if (slot.model->generator) {
            slot.model->generator->loaded.queue().close();
        } else if (slot.model->embedder) {
            slot.model->embedder->loaded.queue().stop();
        }
    }
    const std::deque<Waiter> refused = std::exchange(waiters_, {});
    changed_.notify_all();
    lock.unlock();
    for (const Waiter &waiter : refused) {
        waiter.handler(nullptr, closed_);
    }
}

void ModelPool::stop() {
    close();
    if (thread_.joinable()) {
        thread_.join();
    }
    for (const Slot &slot : slots_) {
        if (slot.model->generator) {
            slot.model->generator->loaded.queue().stop();
        }
    }
    Lock lock(mutex_);
    changed_.wait(lock, [this] { return std::ranges::none_of(slots_, &Slot::leases); });
}

void ModelPool::unload_all() {
    stop();
    for (; !slots_.empty(); slots_.pop_front()) {
        slots_.front().model->unload();
    }
}

// ---- The rest runs with the lock, unless it says otherwise ----

ModelPool::Slots::iterator ModelPool::slot_of(const std::string &name) {
    return std::ranges::find_if(slots_, [&](const Slot &slot) { return slot.offer.name == name; });
}

// The lease is made apart from its deleter, which takes the lock, so that a failed allocation does
// not run that.
ModelPool::Lease ModelPool::lease(Slot &slot, std::optional<Seconds> keep_alive) {
    struct Use {
        Use(ModelPool &owner, Slot &leased) : pool(owner), used(leased) { ++used.leases; }
        Use(const Use &) = delete;
        ~Use() {
            const Lock lock(pool.mutex_);
            used.last_use = Clock::now();
            if (--used.leases == 0) {
                pool.changed_.notify_all();
            }
        }

        ModelPool &pool;
        Slot &used;
    };
    slot.keep_alive = keep_alive.value_or(slot.keep_alive);
    slot.last_use = Clock::now();
    return {std::make_shared<Use>(*this, slot), slot.model.get()};
}

// The only model stays after a failure, so that every request learns the cause. One of several is
// unloaded, and loaded again for the next request.
void ModelPool::start_steps(Slot &slot) {
    const auto on_closed = [this, &slot](const QueueClosed &closed) {
        if (!closed.device_failure) {
            return;
        }
        if (!only_model_) {
            const Lock lock(mutex_);
            slot.has_failed = true;
            changed_.notify_all();
        }
        if (on_failure_) {
            on_failure_(closed);
        }
    };
    if (slot.model->generator) {
        slot.model->generator->loaded.queue().start_thread(after_events_, on_closed,
                                                           slot.model->step_turns);
    } else if (slot.model->embedder) {
        slot.model->embedder->loaded.queue().when_failed(on_closed);
    }
}

void ModelPool::work() {
    Lock lock(mutex_);
    while (!closed_) {
        if (unload_expired(lock)) {
            continue;
        }
        if (!waiters_.empty()) {
            serve_first_waiter(lock);
            continue;
        }
        Clock::time_point next = Clock::now() + std::chrono::hours(1);
        for (const Slot &slot : slots_) {
            if (slot.leases == 0 && has_limit(slot.keep_alive)) {
                next = std::min(next, slot.last_use +
                                          std::chrono::ceil<Clock::duration>(slot.keep_alive));
            }
        }
        changed_.wait_until(lock, next);
    }
}

// Returns whether there was a model to unload.
bool ModelPool::unload_expired(Lock &lock) {
    const auto expired = std::ranges::find_if(slots_, [](const Slot &slot) {
        return slot.leases == 0 &&
               (slot.has_failed ||
                (has_limit(slot.keep_alive) && Clock::now() - slot.last_use >= slot.keep_alive));
    });
    if (expired == slots_.end()) {
        return false;
    }
    unload(expired, lock);
    return true;
}

// Models are loaded in the order in which they were first asked for, so none waits for ever. A
// model is opened before any other gives way to it, so a broken file costs the others nothing.
void ModelPool::serve_first_waiter(Lock &lock) {
    const OfferedModel offer = waiters_.front().offer;
    if (const auto slot = slot_of(offer.name); slot != slots_.end()) {
        if (slot->has_failed) {
            changed_.wait(lock);
        } else {
            answer(offer.name, nullptr, lock);
        }
        return;
    }
    std::exception_ptr error;
    try {
        lock.unlock();
        Slots added(1);
        Slot &slot = added.front();
        slot = {offer, source_.open(offer), limits_.keep_alive};
        if (!make_room(*slot.model, offer.name, lock)) {
            lock.lock();
            return;
        }
        slot.model->load();
        start_steps(slot);
        slot.last_use = Clock::now();
        lock.lock();
        slots_.splice(slots_.end(), added);
    } catch (const std::exception &failure) {
        const std::string message = fmt::format("cannot load {}: {}", offer.name, failure.what());
        log_error(message);
        error = std::make_exception_ptr(std::runtime_error(message));
    }
    if (!lock) {
        lock.lock();
    }
    answer(offer.name, error, lock);
}

// Unloads the models that were used least recently until this one fits, or none is left. Where all
// are busy, one stops taking requests, and goes when it has answered those that it has. Returns
// false if nobody waits for the model any more. It is called, and returns, without the lock.
bool ModelPool::make_room(const PooledModel &model, const std::string &name, Lock &lock) {
    const auto is_wanted = [&] {
        return std::ranges::any_of(waiters_,
                                   [&](const Waiter &waiter) { return waiter.offer.name == name; });
    };
    for (;;) {
        const bool fits = model.fits();
        lock.lock();
        if (!is_wanted() || slots_.empty() || (fits && slots_.size() < limits_.max_models)) {
            const bool loads = is_wanted();
            lock.unlock();
            return loads;
        }
        const auto next_to_go = [&] {
            return std::ranges::min_element(slots_, {}, [](const Slot &slot) {
                return std::pair(slot.leases != 0, slot.last_use);
            });
        };
        Slot &draining = *next_to_go();
        draining.is_draining = true;
        changed_.wait(lock, [&] { return next_to_go()->leases == 0 || !is_wanted(); });
        draining.is_draining = false;
        if (is_wanted()) {
            unload(next_to_go(), lock);
        }
        lock.unlock();
    }
}

void ModelPool::unload(Slots::iterator slot, Lock &lock) {
    if (slot->model->generator) {
        add_load(past_load_, slot->model->generator->loaded.queue().status().load);
        past_load_.running = past_load_.waiting = past_load_.held_tokens = 0;
    }
    Slots removed;
    removed.splice(removed.end(), slots_, slot);
    lock.unlock();
    try {
        slot->model->unload();
        log_info("unloaded " + slot->offer.name);
    } catch (const std::exception &error) {
        log_error(error.what());
    }
    removed.clear();
    lock.lock();
}

// Gives all who wait for this model their leases, or the error.
void ModelPool::answer(const std::string &name, const std::exception_ptr &error, Lock &lock) {
    const auto own = std::stable_partition(waiters_.begin(), waiters_.end(),
                                           [&](const Waiter &w) { return w.offer.name != name; });
    std::vector<std::pair<Handler, Lease>> answers;
    for (auto waiter = own; waiter != waiters_.end(); ++waiter) {
        answers.emplace_back(std::move(waiter->handler),
                             error ? nullptr : lease(*slot_of(name), waiter->keep_alive));
    }
    waiters_.erase(own, waiters_.end());
    lock.unlock();
    for (auto &[handler, model] : answers) {
        handler(std::move(model), error);
    }
    answers.clear();
    lock.lock();
}

} // namespace backplane
