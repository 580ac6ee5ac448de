// Reads the content of messages, which is text and images in every protocol.
#pragma once

#include "json.hpp"
#include "messages.hpp"

namespace backplane::server {

constexpr size_t max_messages = 1 << 14; // also of the parts of one message, and of its calls

// Adds to a message on a line of its own, unless there is nothing to add or to add to.
void append_part(std::string &text, std::string_view part);

// Joins the text parts of one message by line breaks, also those that are empty.
void join_part(std::optional<std::string> &text, std::string_view part);

// Reads a string, or an array of parts that must all be text.
std::string read_text(const Field &content);

// Builds a message from its parts. Texts are joined by line breaks, unless an image parts them.
class MessageParts {
public:
    explicit MessageParts(ChatMessage start) : message_(std::move(start)) {}

    // Takes a part of text, or an image as OpenAI's two protocols or Anthropic's send it.
    void add(Field &part);

    bool is_empty() const { return !follows_text_ && message_.images.empty(); }
    ChatMessage finish() { return std::move(message_); }

private:
    ChatMessage message_;
    bool follows_text_ = false;
};

// Returns the message with this content added, which is a string or an array of parts.
ChatMessage with_content(ChatMessage message, const Field &content);

// Puts the files of Ollama's member `images`, if `owner` has it, before the message's text.
void read_ollama_images(Field &owner, ChatMessage &message);

} // namespace backplane::server
