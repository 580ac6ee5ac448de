// The parameters of /v1/chat/completions and /v1/completions, checked.
#pragma once

#include "served_model.hpp"

namespace backplane::server {

enum class Dialect { chat, text };

struct Prompt {
    std::string text;
    std::vector<int32_t> tokens;
};

struct CompletionRequest {
    Dialect dialect = Dialect::text;
    std::vector<Prompt> prompts;
    size_t choices_per_prompt = 1;

    size_t max_tokens = SIZE_MAX;
    SamplingOptions sampling;
    std::vector<std::string> stop;
    std::optional<size_t> logprobs; // how many of the best tokens go with each
    bool echo = false;

    bool stream = false;
    bool streams_usage = false;

    size_t choice_count() const { return prompts.size() * choices_per_prompt; }
    const Prompt &prompt_of(size_t choice) const { return prompts[choice / choices_per_prompt]; }
};

// Throws an ApiError that names the parameter. One that it does not know is refused.
CompletionRequest read_completion_request(Dialect dialect, const std::string &body,
                                          const ServedModel &model);

} // namespace backplane::server
