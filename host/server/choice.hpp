// One answer to one prompt: turns its tokens into what the client gets.
#pragma once

#include "completion_request.hpp"
#include "generation.hpp"
#include "reasoning_splitter.hpp"
#include "stop_strings.hpp"

namespace backplane::server {

struct ScoredToken {
    std::string bytes;
    float logprob = 0;
};

struct TokenLogprobs {
    ScoredToken chosen;
    std::vector<ScoredToken> best;
    size_t offset = 0; // in characters, from the start of the prompt
};

// What a choice has gained since the client last heard of it.
struct Delta {
    ReplyText text;
    std::vector<TokenLogprobs> logprobs;
    const char *finish_reason = nullptr;

    bool is_empty() const {
        return text.answer.empty() && text.reasoning.empty() && logprobs.empty() && !finish_reason;
    }
};

class Choice {
public:
    Choice(const CompletionRequest &request, const Prompt &prompt, const Tokenizer &tokenizer);

    // Returns whether the answer goes on.
    bool push(int32_t token, const Prediction &prediction);
    void finish(StopReason reason);

    Delta take() { return std::exchange(delta_, {}); }

private:
    void append(const ReplyText &text);
    void note_logprobs(int32_t token, const Prediction &prediction, size_t count);

    Tokenizer tokenizer_;
    std::optional<size_t> logprobs_;
    std::optional<ReasoningSplitter> splitter_; // of a chat
    Utf8Stream characters_;                     // of raw text
    StopStrings stops_;
    size_t offset_;
    Delta delta_;
};

} // namespace backplane::server
