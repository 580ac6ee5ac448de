#include "choice.hpp"

namespace backplane::server {
namespace {

size_t character_count(std::string_view text) {
    return std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xc0) != 0x80; });
}

// A step without all the logits chose among the tokens that it ranked.
float logit_of(int32_t token, const Prediction &prediction) {
    if (!prediction.logits().empty()) {
        return prediction.logits()[token];
    }
    const std::vector<Candidate> ranked = prediction.all();
    return std::ranges::find(ranked, token, &Candidate::id)->logit;
}

} // namespace

Choice::Choice(const CompletionRequest &request, const Prompt &prompt, const Tokenizer &tokenizer)
    : tokenizer_(tokenizer), logprobs_(request.logprobs), stops_(request.stop),
      offset_(character_count(prompt.text)) {
    if (request.dialect == Dialect::chat) {
        splitter_.emplace(tokenizer, prompt.text);
    } else if (request.echo) {
        delta_.text.answer = characters_.push(prompt.text);
    }
}

bool Choice::push(int32_t token, const Prediction &prediction) {
    if (tokenizer_.ends_generation(token)) {
        return false;
    }
    if (logprobs_) {
        note_logprobs(token, prediction, *logprobs_);
    }
    append(splitter_ ? splitter_->push(token)
                     : ReplyText{.answer = characters_.push(tokenizer_.piece(token))});
    return !stops_.has_stopped();
}

void Choice::finish(StopReason reason) {
    append(splitter_ ? splitter_->finish() : ReplyText{.answer = characters_.finish()});
    delta_.text.answer += stops_.finish();
    delta_.finish_reason = reason == StopReason::asked || stops_.has_stopped() ? "stop" : "length";
}

void Choice::append(const ReplyText &text) {
    delta_.text.reasoning += text.reasoning;
    delta_.text.answer += stops_.push(text.answer);
}

void Choice::note_logprobs(int32_t token, const Prediction &prediction, size_t count) {
    const auto scored = [&](const Candidate &candidate) {
        return ScoredToken{tokenizer_.spelling(candidate.id),
                           prediction.log_probability(candidate.logit)};
    };
    TokenLogprobs &entry = delta_.logprobs.emplace_back();
    entry.chosen = scored({token, logit_of(token, prediction)});
    std::ranges::transform(prediction.candidates(count), std::back_inserter(entry.best), scored);
    entry.offset = offset_;
    offset_ += character_count(tokenizer_.piece(token));
}

} // namespace backplane::server
