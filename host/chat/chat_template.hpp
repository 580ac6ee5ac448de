// Turns a conversation into the prompt that a model was trained on, with its Jinja template.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "tokenizer.hpp"

namespace backplane {

namespace jinja {
class Template;
}

struct ChatMessage {
    std::string role;
    std::string content;
    std::string reasoning; // what an assistant thought before it answered; may be empty
    std::string name;      // of the speaker; may be empty
};

struct ChatOptions {
    using Variable = std::variant<bool, int64_t, double, std::string>;

    bool add_generation_prompt = true;         // end with the opening of the assistant's turn
    std::map<std::string, Variable> variables; // such as enable_thinking and reasoning_effort
};

// A prompt as its author or a template wrote it, and as the model reads it.
struct TextPrompt {
    std::string text;
    std::vector<int32_t> tokens;
};

// Copies are cheap, and any thread may use any of them.
class ChatTemplate {
public:
    // Takes the model's own template. Throws if it has none, or one that is empty, is not UTF-8 or
    // cannot be parsed.
    ChatTemplate(const Metadata &metadata, Tokenizer tokenizer);
    // Takes another template, such as a file's.
    ChatTemplate(std::string_view source, Tokenizer tokenizer);

    // The tokens open with one BOS if the template writes it or the tokenizer wants it. No byte of
    // a message becomes part of a marker. Throws std::invalid_argument if the template
    // refuses this conversation or fails on it.
    TextPrompt apply(const std::vector<ChatMessage> &messages,
                     const ChatOptions &options = {}) const;

private:
    std::shared_ptr<const jinja::Template> template_;
    Tokenizer tokenizer_;
    std::vector<int32_t> markers_; // that the template spells
};

} // namespace backplane
