// A request under way, as the thread that answers its client sees it.
#pragma once

#include <memory>

#include "choice.hpp"
#include "scheduler_thread.hpp"

namespace backplane::server {

struct Usage {
    size_t prompt_tokens = 0;
    size_t cached_tokens = 0;
    size_t completion_tokens = 0;
};

struct Progress {
    std::vector<Delta> deltas; // by choice
    Usage usage;
    bool is_done = false;
};

class Completion {
public:
    // Throws an ApiError if the scheduler does not take it.
    Completion(CompletionRequest request, const Tokenizer &tokenizer, SchedulerThread &scheduler);

    // Cancels what has not ended.
    ~Completion() { scheduler_.cancel(tickets_); }

    Completion(const Completion &) = delete;
    Completion &operator=(const Completion &) = delete;

    const CompletionRequest &request() const { return request_; }

    // Waits for the end or, if the request streams, for anything new. Returns nothing once the
    // client `has_left`, which it asks now and then. Throws the error of any choice.
    std::optional<Progress> next(const std::function<bool()> &has_left);

private:
    struct Shared;

    GenerationRequest make_request(size_t choice) const;

    CompletionRequest request_;
    SchedulerThread &scheduler_;
    std::shared_ptr<Shared> shared_; // with the handlers, which may outlive this
    std::vector<SchedulerThread::Ticket> tickets_;
};

} // namespace backplane::server
