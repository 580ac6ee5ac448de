// Turns the tokens of one answer into text, as they arrive.
#pragma once

#include <optional>

#include "reasoning_splitter.hpp"
#include "stop_strings.hpp"

namespace backplane {

struct ReplyOptions {
    bool splits_reasoning = false; // keeps what a chat model thinks apart from its answer
    bool echoes_prompt = false;    // begins the answer with the text of the prompt

    // The answer ends before the first of these. The text of the reasoning is not searched, but a
    // control token that one of them names counts wherever it comes.
    std::vector<std::string> stops;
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

private:
    ReplyText flush_characters();

    Tokenizer tokenizer_;
    std::optional<ReasoningSplitter> splitter_;
    Utf8Stream characters_; // used where there is no splitter
    StopStrings stops_;
    std::string echo_; // goes out with the first text
};

} // namespace backplane
