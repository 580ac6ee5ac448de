// The parameters of /v1/chat/completions and /v1/completions, checked.
#pragma once

#include "loaded_model.hpp"

namespace backplane::server {

// A model with the server's settings for it. Any thread may use it.
struct ServedModel {
    LoadedModel &loaded;
    std::string name;
    Request defaults; // its `max_tokens` is a limit that no request can raise
    ChatOptions default_chat_options;
    size_t max_token_bytes = 0; // the length of the vocabulary's longest token
    std::string devices;        // as JSON

    const Tokenizer &tokenizer() const { return loaded.opened().tokenizer(); }
    uint32_t context() const { return loaded.engine().context(); }
    uint32_t vocabulary_size() const { return loaded.engine().vocabulary_size(); }
};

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
