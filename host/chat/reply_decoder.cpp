#include "reply_decoder.hpp"

#include <utility>

namespace backplane {

ReplyDecoder::ReplyDecoder(const Tokenizer &tokenizer, std::string_view prompt,
                           const ReplyOptions &options)
    : tokenizer_(tokenizer), stops_(options.stops),
      echo_(options.echoes_prompt ? characters_.push(prompt) : "") {
    if (options.splits_reasoning) {
        splitter_.emplace(tokenizer, prompt);
    }
}

ReplyText ReplyDecoder::push(int32_t token) {
    const std::string piece = tokenizer_.piece(token);
    ReplyText text =
        splitter_ ? splitter_->push(token) : ReplyText{.answer = characters_.push(piece)};
    text.answer = std::exchange(echo_, {}) + stops_.push(text.answer);
    if (piece.empty() && !has_stopped()) {
        text.answer += stops_.push_control_token(tokenizer_.spelling(token));
        if (has_stopped()) { // What is still held back came before the token.
            text += flush_characters();
        }
    }
    return text;
}

ReplyText ReplyDecoder::finish() {
    ReplyText text = flush_characters();
    text.answer = std::exchange(echo_, {}) + stops_.push(text.answer);
    text.answer += stops_.finish();
    return text;
}

ReplyText ReplyDecoder::flush_characters() {
    return splitter_ ? splitter_->finish() : ReplyText{.answer = characters_.finish()};
}

} // namespace backplane
