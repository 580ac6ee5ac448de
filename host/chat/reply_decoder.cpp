#include "reply_decoder.hpp"

#include <utility>

namespace backplane {

ReplyDecoder::ReplyDecoder(const Tokenizer &tokenizer, std::string_view prompt,
                           const ReplyOptions &options)
    : tokenizer_(tokenizer), stops_(options.stops),
      echo_(options.echoes_prompt ? characters_.push(prompt) : "") {
    if (options.splits_reasoning) {
        splitter_.emplace(tokenizer, prompt, options.callable_tools());
    }
    if (auto tools = options.callable_tools()) {
        parser_.emplace(std::move(tools));
    }
}

ReplyText ReplyDecoder::push(int32_t token) {
    const std::string piece = tokenizer_.piece(token);
    ReplyText text = find_stops(splitter_ ? find_calls(split(token))
                                          : ReplyText{.answer = characters_.push(piece)});
    if (piece.empty() && !has_stopped()) {
        text.answer += stops_.push_control_token(tokenizer_.spelling(token));
        if (has_stopped()) { // What is still held back came before the token.
            text += flush_characters();
        }
    }
    return text;
}

ReplyText ReplyDecoder::finish() {
    ReplyText text = find_stops(flush_characters());
    text.answer += stops_.finish();
    return text;
}

ReplyText ReplyDecoder::split(int32_t token) {
    constexpr auto reasoning = ReasoningSplitter::Place::reasoning;
    const bool was_reasoning = splitter_->place() == reasoning;
    ReplyText text = splitter_->push(token);
    reasoning_tokens_ += was_reasoning || splitter_->place() == reasoning ? 1 : 0;
    return text;
}

ReplyText ReplyDecoder::find_calls(ReplyText text) {
    if (parser_) {
        text += parser_->push(std::exchange(text.answer, {}));
    }
    return text;
}

ReplyText ReplyDecoder::find_stops(ReplyText text) {
    text.answer = std::exchange(echo_, {}) + stops_.push(text.answer);
    if (has_stopped()) {
        text.calls.clear();
    } else if (!text.calls.empty()) { // The text before a call goes out before it.
        text.answer += stops_.finish();
    }
    return text;
}

ReplyText ReplyDecoder::flush_characters() {
    ReplyText text =
        splitter_ ? find_calls(splitter_->finish()) : ReplyText{.answer = characters_.finish()};
    if (parser_) {
        text += parser_->finish();
    }
    return text;
}

} // namespace backplane
