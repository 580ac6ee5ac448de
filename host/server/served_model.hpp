// What the server knows of its model. Any thread may read it.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "chat_template.hpp"
#include "sampler.hpp"

namespace backplane::server {

struct ServedModel {
    std::string name;
    Tokenizer tokenizer;

    std::optional<ChatTemplate> chat_template;
    std::string why_no_template;

    ChatOptions default_chat_options;
    std::function<SamplingOptions()> default_sampling;
    size_t most_answer_tokens = SIZE_MAX;

    uint32_t context = 0;
    uint32_t vocabulary_size = 0;
    std::vector<int32_t> end_tokens;
    size_t longest_token = 0; // in bytes
    std::string devices;      // as JSON
};

} // namespace backplane::server
