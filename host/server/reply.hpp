// What clients get, in OpenAI's forms.
#pragma once

#include <nlohmann/json_fwd.hpp>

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

// Returns the error as a server-sent event.
std::string error_event(const ApiError &error);

// The answer to one completion request.
class OpenAiReply {
public:
    // Both must outlive it.
    OpenAiReply(const CompletionRequest &request, const ServedModel &model);

    // Returns the body for a request that does not stream.
    std::string whole(const Progress &progress) const;

    // Returns the server-sent events for this progress, which may be none.
    std::string events(const Progress &progress);

private:
    std::string document(nlohmann::json choices, const Usage *usage) const;

    const CompletionRequest &request_;
    const ServedModel &model_;
    std::string id_;
    int64_t created_;
    std::vector<bool> has_begun_; // by choice
};

} // namespace backplane::server
