// Turns the tokens of one answer into text, as they arrive.
#pragma once

#include <optional>

#include "reasoning_splitter.hpp"
#include "stop_strings.hpp"
#include "tool_call_parser.hpp"

namespace backplane {

struct ReplyOptions {
    bool splits_reasoning = false; // keeps what a chat model thinks apart from its answer
    bool echoes_prompt = false;    // begins the answer with the text of the prompt

    // The answer ends before the first of these. Reasoning and calls are not searched, but a
    // control token that one of them names counts wherever it comes.
    std::vector<std::string> stops;

    // The calls of these are kept apart from the answer too. It needs `splits_reasoning`.
    std::shared_ptr<const ToolSet> tools;

    // Returns `tools` if the model may call any of them, or else null.
    std::shared_ptr<const ToolSet> callable_tools() const {
        return splits_reasoning && tools && !tools->entries.empty() ? tools : nullptr;
    }
};

class ReplyDecoder {
public:
    ReplyDecoder(const Tokenizer &tokenizer, std::string_view prompt, const ReplyOptions &options);

    // Returns the new text, in whole characters. What may be the start of a character, a tag or a
    // stop string is held back.
    ReplyText push(int32_t token);

    // Returns what was held back.
    ReplyText finish();

    // Returns whether the answer has met a stop string.
    bool has_stopped() const { return stops_.has_stopped(); }
    const std::string &stop() const { return stops_.met(); }

    bool has_whole_calls() const { return parser_ && parser_->has_whole_calls(); }

    // Counts the tags around the reasoning too.
    size_t reasoning_tokens() const { return reasoning_tokens_; }

private:
    ReplyText split(int32_t token);
    ReplyText find_calls(ReplyText text);
    ReplyText find_stops(ReplyText text);
    ReplyText flush_characters();

    Tokenizer tokenizer_;
    std::optional<ReasoningSplitter> splitter_;
    std::optional<ToolCallParser> parser_;
    size_t reasoning_tokens_ = 0;
    Utf8Stream characters_; // used where there is no splitter
    StopStrings stops_;
    std::string echo_; // goes out with the first text
};

} // namespace backplane
