// The parameters of /v1/chat/completions and /v1/completions, checked.
#pragma once

#include "protocol.hpp"

namespace backplane::server {

enum class Dialect { chat, text };

struct CompletionRequest {
    Dialect dialect = Dialect::text;
    std::vector<TextPrompt> prompts;
    size_t choices_per_prompt = 1;
    Request common; // what is asked for each of the prompts

    bool stream = false;
    bool streams_usage = false;

    size_t choice_count() const { return prompts.size() * choices_per_prompt; }
};

// Throws an ApiError that names the parameter. One that it does not know is refused.
CompletionRequest read_completion_request(Dialect dialect, const std::string &body,
                                          const ServedModel &model);

} // namespace backplane::server
