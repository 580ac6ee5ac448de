// The turns so far, and the prompt that asks for the next answer.
#pragma once

#include "chat_template.hpp"

namespace backplane {

class Conversation {
public:
    Conversation(ChatTemplate chat_template, Tokenizer tokenizer, ChatOptions options)
        : template_(std::move(chat_template)), tokenizer_(std::move(tokenizer)),
          options_(std::move(options)) {}

    void add(ChatMessage message) { messages_.push_back(std::move(message)); }

    // `computed` is the prompt and the answer, as the model saw and wrote them.
    void add_answer(ChatMessage message, std::vector<int32_t> computed);

    // Returns the prompt that asks for the next answer.
    TextPrompt prompt() const;

    // Drops the oldest turns until the prompt has at most this many tokens, or only the system's
    // message and the last question are left. Returns how many went.
    size_t shorten_to(size_t token_count);

private:
    ChatTemplate template_;
    Tokenizer tokenizer_;
    ChatOptions options_;
    std::vector<ChatMessage> messages_;
    std::vector<int32_t> computed_;
};

} // namespace backplane
