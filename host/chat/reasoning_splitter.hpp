// Keeps what a model thinks apart from what it answers, as its tokens arrive.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "tool_set.hpp"
#include "utf8_stream.hpp"

namespace backplane {

struct ReasoningTags {
    std::string_view opening;
    std::string_view closing;
};

inline constexpr ReasoningTags reasoning_tags[] = {
    {"<think>", "</think>"},
    {"[THINK]", "[/THINK]"},
    {"<|channel>thought", "<channel|>"},
};

// Knows tags such as <think> and Gemma's thought channel, which count only at the start of a reply,
// and gpt-oss's channels. They and the white space around them are dropped. A reply with none is
// all answer, byte for byte.
class ReasoningSplitter {
public:
    enum class Place { start, channel_header, reasoning, answer };

    // `prompt` is TextPrompt::text, in which the template may have opened the reasoning already.
    // With `tools`, the answer is their marked text, and includes each header that calls one.
    ReasoningSplitter(Tokenizer tokenizer, std::string_view prompt,
                      std::shared_ptr<const ToolSet> tools = {});

    // Returns the new text, in whole characters. What may be the start of a tag is held back.
    ReplyText push(int32_t token);

    // Returns what was held back.
    ReplyText finish();

    Place place() const { return place_; }
    bool has_channels() const { return has_channels_; }

    // Returns whether the last header of a channel has called a tool.
    bool is_in_call() const { return is_in_call_; }

    // These three describe the reasoning that is under way.
    std::string_view closing_tag() const { return closing_tag_; }
    std::string_view start_of_closing_tag() const; // as far as the text so far may be that
    bool is_inside_character() const { return reasoning_.is_inside_character(); }

private:
    bool follow_channels(int32_t token, const std::string &spelling);
    void end_header();
    std::string marked(int32_t token, std::string text) const;
    void look_for_opening();
    void enter(Place place);
    std::string take_reasoning();
    std::string take(size_t length);

    Tokenizer tokenizer_;
    std::shared_ptr<const ToolSet> tools_;
    Place place_ = Place::start;
    bool has_channels_ = false;
    bool is_in_call_ = false;
    bool skips_space_ = false;
    std::string_view closing_tag_;
    std::string held_;
    Utf8Stream reasoning_;
    Utf8Stream answer_;
};

} // namespace backplane
