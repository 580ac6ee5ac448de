// Tracks what drafts cost, and works out how long they should be.
#pragma once

#include <array>

#include "drafter.hpp"

namespace backplane {

// Element n is the chance that the first n + 1 tokens of a draft are all right, or 0 if the draft
// cannot be that long.
using DraftChances = std::array<double, max_draft_tokens>;

// Returns how many of the draft's first `depth` tokens are likely enough to be verified.
uint32_t length_at_depth(const DraftChances &chances, uint32_t depth);

// Moves an average towards a sample that has this weight.
void move_towards(double &average, double sample, double weight);

// The time that some work usually takes.
class UsualTime {
public:
    void add(double seconds);

    // Returns 0 until the work has been timed a few times.
    double seconds() const;

private:
    double seconds_ = 0;
    uint64_t count_ = 0;
};

struct DraftPlan {
    uint32_t depth = 0; // the length of the longest draft
    double gain = 0;    // in tokens a second, as a multiple of those without drafts
};

class DraftCosts {
public:
    DraftCosts();

    // `seconds` leaves out the writing of the drafts.
    void add_step(size_t answers, size_t drafted, double seconds);

    // Returns the depth that should give the most tokens a second. Each level takes
    // `seconds_per_depth` to write, and the first `written` levels have been paid for.
    DraftPlan best_plan(std::span<const DraftChances> answers, double seconds_per_depth = 0,
                        uint32_t written = 0) const;

private:
    struct Batch {
        UsualTime plain;
        std::array<double, max_draft_tokens + 1>
            costs; // in plain steps, by the drafts' mean length
    };

    std::array<Batch, max_drafted_answers> batches_; // by the number of answers, from 1 on
};

} // namespace backplane
