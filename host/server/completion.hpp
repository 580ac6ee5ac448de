// Collects the events of a request's choices, for the thread that answers its client.
#pragma once

#include <memory>

#include "api_error.hpp"
#include "completion_request.hpp"

namespace backplane::server {

struct TokenLogprobs {
    ScoredToken sampled;
    std::vector<ScoredToken> top;
    size_t offset = 0; // in characters, from the start of the prompt
};

// What a choice has gained since the client last heard of it.
struct Delta {
    ReplyText text;
    std::vector<TokenLogprobs> logprobs;
    std::optional<FinishReason> finish_reason;

    bool is_empty() const { return text.is_empty() && logprobs.empty() && !finish_reason; }
};

struct Progress {
    std::vector<Delta> deltas; // one for each choice
    Usage usage;               // of the choices that have finished
    bool is_done = false;
};

class Completion {
public:
    // Throws if the model does not take the request.
    Completion(CompletionRequest request, LoadedModel &model);

    // Cancels what has not ended.
    ~Completion() { queue_.cancel(tickets_); }

    Completion(const Completion &) = delete;
    Completion &operator=(const Completion &) = delete;

    const CompletionRequest &request() const { return request_; }

    // Waits for the end or, if the request streams, for anything new. Returns nothing once the
    // client `has_left`, which it asks now and then. Throws the error of any choice.
    std::optional<Progress> next(const std::function<bool()> &has_left);

private:
    struct Shared;

    CompletionRequest request_;
    RequestQueue &queue_;
    std::shared_ptr<Shared> shared_; // shared with the event handler, which may outlive this
    std::vector<RequestQueue::Ticket> tickets_;
};

} // namespace backplane::server
