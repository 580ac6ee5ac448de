// Keeps what a model thinks apart from what it answers, as its tokens arrive.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "tokenizer.hpp"
#include "utf8_stream.hpp"

namespace backplane {

struct ReplyText {
    std::string reasoning;
    std::string answer;

    bool is_empty() const { return reasoning.empty() && answer.empty(); }

    void operator+=(const ReplyText &more) {
        reasoning += more.reasoning;
        answer += more.answer;
    }
};

// Knows tags such as <think> and Gemma's thought channel, which count only at the start of a reply,
// and gpt-oss's channels. They and the white space around them are dropped. A reply with none is
// all answer, byte for byte.
class ReasoningSplitter {
public:
    // `prompt` is TextPrompt::text, in which the template may have opened the reasoning already.
    ReasoningSplitter(Tokenizer tokenizer, std::string_view prompt);

    // Returns the new text, in whole characters. What may be the start of a tag is held back.
    ReplyText push(int32_t token);

    // Returns what was held back.
    ReplyText finish();

private:
    enum class Place { start, channel_header, reasoning, answer };

    bool follow_channels(std::string_view spelling);
    void look_for_opening();
    void enter(Place place);
    std::string take_reasoning();
    std::string take(size_t length);

    Tokenizer tokenizer_;
    Place place_ = Place::start;
    bool has_channels_ = false;
    bool skips_space_ = false;
    std::string_view closing_tag_;
    std::string held_;
    Utf8Stream reasoning_;
    Utf8Stream answer_;
};

} // namespace backplane
