// Turns a conversation into the prompt that a model was trained on, with its Jinja template.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "image_reader.hpp"
#include "messages.hpp"
#include "tokenizer.hpp"

namespace backplane {

class ToolSet;

// A prompt as its author or a template wrote it, and as the model reads it.
struct TextPrompt {
    std::string text;
    std::vector<int32_t> tokens;
    PromptTiles images;
};

// Copies are cheap, and any thread may use any of them.
class ChatTemplate {
public:
    // Takes the model's own template. Throws if it has none, or one that is empty, is not UTF-8 or
    // cannot be parsed.
    ChatTemplate(const Metadata &metadata, Tokenizer tokenizer);
    // Takes another template, such as a file's.
    ChatTemplate(std::string_view source, Tokenizer tokenizer);

    // Returns a copy that takes messages with images.
    ChatTemplate with_images(std::shared_ptr<const ImageReader> reader) const;

    // The tokens open with one BOS if the template writes it or the tokenizer wants it. No byte of
    // a message or a tool becomes part of a marker. Throws std::invalid_argument if the template
    // refuses this conversation or cannot offer its tools, and PromptTooLong for more than
    // `context` tokens.
    TextPrompt apply(const std::vector<ChatMessage> &messages, const ChatOptions &options = {},
                     size_t context = SIZE_MAX) const;

    // Returns the tools of options that apply() has taken, ready for reading and constraining the
    // answer, or null if there are none.
    std::shared_ptr<const ToolSet> tools_for(const ChatOptions &options) const;

private:
    struct Parts;
    std::shared_ptr<const Parts> parts_;
    std::shared_ptr<const ImageReader> images_;
};

// Returns whether the prompt will end inside the last message.
bool is_continued(const std::vector<ChatMessage> &messages, const ChatOptions &options);

} // namespace backplane
