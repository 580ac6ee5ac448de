#include "reasoning_splitter.hpp"

#include <algorithm>
#include <array>
#include <utility>

namespace backplane {
namespace {

struct Tags {
    std::string_view opening;
    std::string_view closing;
};

constexpr std::array<Tags, 3> known_tags = {{
    {"<think>", "</think>"},
    {"[THINK]", "[/THINK]"},
    {"<|channel>thought", "<channel|>"},
}};

constexpr std::string_view spaces = " \t\r\n";

size_t leading_spaces(std::string_view text) {
    return std::min(text.find_first_not_of(spaces), text.size());
}

std::string_view without_trailing_spaces(std::string_view text) {
    return text.substr(0, text.find_last_not_of(spaces) + 1);
}

bool is_part_of_a_tag(std::string_view spelling) {
    return std::ranges::any_of(known_tags, [&](const Tags &tags) {
        return tags.opening.starts_with(spelling) || tags.closing == spelling;
    });
}

// Returns where `tag` is in `text`, or else where it may be if more text follows.
size_t possible_start(std::string_view text, std::string_view tag) {
    size_t start = text.find(tag);
    if (start == std::string_view::npos) {
        start = text.size() - std::min(text.size(), tag.size());
        while (!tag.starts_with(text.substr(start))) {
            ++start;
        }
    }
    return start;
}

} // namespace

ReasoningSplitter::ReasoningSplitter(Tokenizer tokenizer, std::string_view prompt)
    : tokenizer_(std::move(tokenizer)) {
    prompt = without_trailing_spaces(prompt);
    if (prompt.ends_with("<|start|>assistant")) {
        has_channels_ = true;
        enter(Place::channel_header);
    }
    for (const Tags &tags : known_tags) {
        if (prompt.ends_with(tags.opening)) {
            closing_tag_ = tags.closing;
            enter(Place::reasoning);
        }
    }
}

ReplyText ReasoningSplitter::push(int32_t token) {
    // Vocabularies differ on whether a tag is a control token, which has no piece.
    const std::string spelling = tokenizer_.spelling(token);
    if (has_channels_ && follow_channels(spelling)) {
        return {};
    }
    const bool seeks_tags = !has_channels_ && place_ != Place::answer;
    held_ += seeks_tags && is_part_of_a_tag(spelling) ? spelling : tokenizer_.piece(token);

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
bool ReasoningSplitter::follow_channels(std::string_view spelling) {
    if (spelling == "<|end|>") {
        held_.clear();
        enter(Place::channel_header);
    } else if (place_ != Place::channel_header) {
        return false;
    } else if (spelling == "<|message|>") {
        const bool is_analysis = held_.find("<|channel|>analysis") != std::string::npos;
        held_.clear();
        enter(is_analysis ? Place::reasoning : Place::answer);
    } else {
        held_ += spelling;
    }
    return true;
}

void ReasoningSplitter::look_for_opening() {
    const size_t start = leading_spaces(held_);
    const std::string_view text = std::string_view(held_).substr(start);
    bool may_follow = false;
    for (const Tags &tags : known_tags) {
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
