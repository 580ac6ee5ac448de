#include "reasoning_splitter.hpp"

#include <algorithm>
#include <utility>

#include "partial_match.hpp"

namespace backplane {
namespace {

constexpr std::string_view channel_start = "<|start|>assistant";

bool is_part_of_a_tag(std::string_view spelling) {
    return std::ranges::any_of(reasoning_tags, [&](const ReasoningTags &tags) {
        return tags.opening.starts_with(spelling) || tags.closing == spelling;
    });
}

} // namespace

ReasoningSplitter::ReasoningSplitter(Tokenizer tokenizer, std::string_view prompt,
                                     std::shared_ptr<const ToolSet> tools)
    : tokenizer_(std::move(tokenizer)), tools_(std::move(tools)) {
    prompt = without_trailing_spaces(prompt);
    if (prompt.ends_with(channel_start)) {
        closing_tag_ = "<|end|>";
        has_channels_ = true;
        enter(Place::channel_header);
    }
    for (const ReasoningTags &tags : reasoning_tags) {
        if (prompt.ends_with(tags.opening)) {
            closing_tag_ = tags.closing;
            enter(Place::reasoning);
        }
    }
}

ReplyText ReasoningSplitter::push(int32_t token) {
    // Vocabularies differ on whether a tag is a control token, which has no piece.
    const std::string spelling = tokenizer_.spelling(token);
    if (!has_channels_ || !follow_channels(token, spelling)) {
        const bool seeks_tags = !has_channels_ && place_ != Place::answer;
        std::string piece =
            seeks_tags && is_part_of_a_tag(spelling) ? spelling : tokenizer_.piece(token);
        held_ += place_ == Place::reasoning ? piece : marked(token, piece);
    }

    ReplyText text;
    if (place_ == Place::start) {
        look_for_opening();
    }
    if (place_ == Place::reasoning) {
        text.reasoning = reasoning_.push(take_reasoning());
    }
    if (place_ == Place::answer) {
        text.answer = answer_.push(take(held_.size()));
    }
    return text;
}

ReplyText ReasoningSplitter::finish() {
    ReplyText text{reasoning_.finish(), answer_.finish()};
    if (place_ == Place::start) {
        text.answer += held_;
    } else if (place_ == Place::reasoning) {
        text.reasoning += without_trailing_spaces(held_);
    }
    held_.clear();
    return text;
}

// A reply of gpt-oss is a series of <|channel|>NAME<|message|>TEXT<|end|><|start|>assistant.
// Returns whether the token belongs to this frame.
bool ReasoningSplitter::follow_channels(int32_t token, const std::string &spelling) {
    if (spelling == closing_tag_) {
        held_.clear();
        enter(Place::channel_header);
        return true;
    }
    if (place_ != Place::channel_header) {
        return false;
    }
    held_ += marked(token, spelling);
    if (spelling == "<|message|>") {
        end_header();
    }
    return true;
}

void ReasoningSplitter::end_header() {
    const std::string header = std::exchange(held_, {});
    is_in_call_ = tools_ && header.find("to=functions.") != std::string::npos;
    if (is_in_call_) { // The opening of the reply's first header is in the prompt.
        const size_t start = header.find(channel_start);
        for (const Step &step : tools_->opening) {
            held_ += step.text;
        }
        held_ += header.substr(start == std::string::npos ? 0 : start + channel_start.size());
    }
    const bool is_analysis = header.find("<|channel|>analysis") != std::string::npos;
    enter(is_analysis && !is_in_call_ ? Place::reasoning : Place::answer);
}

std::string ReasoningSplitter::marked(int32_t token, std::string text) const {
    return tools_ ? tools_->marked(token, std::move(text)) : text;
}

std::string_view ReasoningSplitter::start_of_closing_tag() const {
    return std::string_view(held_).substr(leading_spaces(held_));
}

void ReasoningSplitter::look_for_opening() {
    const size_t start = leading_spaces(held_);
    const std::string_view text = std::string_view(held_).substr(start);
    bool may_follow = false;
    for (const ReasoningTags &tags : reasoning_tags) {
        if (text.starts_with(tags.opening)) {
            held_.erase(0, start + tags.opening.size());
            closing_tag_ = tags.closing;
            enter(Place::reasoning);
            return;
        }
        may_follow = may_follow || tags.opening.starts_with(text);
    }
    if (!may_follow) {
        place_ = Place::answer;
    }
}

void ReasoningSplitter::enter(Place place) {
    place_ = place;
    skips_space_ = true;
}

std::string ReasoningSplitter::take_reasoning() {
    const size_t tag = has_channels_ ? held_.size() : possible_start(held_, closing_tag_);
    const bool ends = !has_channels_ && held_.size() - tag >= closing_tag_.size();
    std::string text = take(without_trailing_spaces(std::string_view(held_).substr(0, tag)).size());
    if (ends) {
        held_.erase(0, held_.find(closing_tag_) + closing_tag_.size());
        enter(Place::answer);
    }
    return text;
}

// Removes and returns the first bytes of those held, less the white space that follows a tag.
std::string ReasoningSplitter::take(size_t length) {
    std::string text = held_.substr(0, length);
    held_.erase(0, length);
    if (skips_space_) {
        text.erase(0, leading_spaces(text));
        skips_space_ = text.empty();
    }
    return text;
}

} // namespace backplane
