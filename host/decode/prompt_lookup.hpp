// Prompt lookup drafts what followed the last time that the text ended as it does now.
#pragma once

#include <array>

#include "drafter.hpp"

namespace backplane {

// An earlier place where a text has the tokens that it ends with.
struct Repetition {
    // A longer repetition predicts hardly better.
    static constexpr uint32_t longest = 8;

    uint32_t length = 0; // 0 if there is none
    size_t next = 0;     // the index of the token that followed there
};

// Returns the longest repetition, and the latest of those that are equally long.
Repetition find_repetition(std::span<const int32_t> text);

// Returns the `count` tokens that followed the repetition.
std::vector<int32_t> draft_after(std::span<const int32_t> text, const Repetition &repetition,
                                 uint32_t count);

// Tracks how often drafts are right and what they cost.
class DraftStatistics {
public:
    DraftStatistics();

    // Records whether a repetition predicted the next token, which is known without drafting it.
    void add_outcome(uint32_t repetition_length, bool was_right);
    void add_step(uint32_t drafted, double seconds);

    // Returns the length of draft that should give the most tokens a second, or 0 if none pays.
    uint32_t best_length(uint32_t repetition_length, uint32_t max_length) const;

private:
    std::array<double, Repetition::longest + 1> chances_{}; // of being right, by length
    std::array<double, max_draft_tokens + 1> costs_{};      // in plain steps, by length of draft
    double plain_seconds_ = 0;
    uint64_t plain_steps_ = 0;
};

class PromptLookup final : public Drafter {
public:
    uint32_t draft_length(uint64_t request, std::span<const int32_t> text,
                          uint32_t max_length) override;
    std::vector<int32_t> draft(std::span<const int32_t> text, uint32_t length) override {
        return draft_after(text, repetition_, length);
    }
    void record_step(uint32_t length, double seconds) override {
        statistics_.add_step(length, seconds);
    }

private:
    DraftStatistics statistics_;

    // The first `seen_` tokens of that request's text end with this repetition.
    uint64_t request_ = UINT64_MAX;
    size_t seen_ = 0;
    Repetition repetition_;
};

} // namespace backplane
