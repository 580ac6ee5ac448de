// A model on its devices: requests go in, and events come out. Every front end generates here.
#pragma once

#include "opened_model.hpp"
#include "reply_constraint.hpp"
#include "request_queue.hpp"

namespace backplane {

// Any number of threads may use it at once, and their requests share steps.
class LoadedModel {
public:
    // Gets the events of each answer in order. Returning false for a Token cancels that answer.
    using EventHandler = std::function<bool(size_t answer, Event event)>;

    // Both must outlive it. At most `capacity` answers run or wait at once.
    LoadedModel(const OpenedModel &opened, Engine &engine, size_t capacity = SIZE_MAX);

    const OpenedModel &opened() const { return opened_; }
    const Engine &engine() const { return engine_; }
    RequestQueue &queue() { return queue_; }

    // Queues `answers_each` answers to each request, numbered in that order, and returns at once.
    // It throws as RequestQueue::add does, and std::invalid_argument for a grammar or a tool that
    // cannot be enforced. The handler runs within a step, so it must not wait.
    std::vector<RequestQueue::Ticket> submit(std::span<const Request> requests, size_t answers_each,
                                             const EventHandler &on_event);

    // Generates one answer, and throws its error if it fails. `on_token` runs on the calling thread
    // and outside the steps, so it holds no other request up. The answer is cancelled once that
    // returns false, or `is_cancelled` returns true, which is asked after each step and token.
    Finished generate(const Request &request, const std::function<bool(const Token &)> &on_token,
                      const std::function<bool()> &is_cancelled = {});

private:
    ReplyConstraints::Maker constraints_for(const Request &request) const;

    const OpenedModel &opened_;
    const Engine &engine_;
    Lazy<ReplyConstraints> constraints_;
    RequestQueue queue_;
};

} // namespace backplane
