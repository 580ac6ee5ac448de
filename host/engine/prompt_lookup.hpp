// Guesses that a text goes on as it did the last time it ended like this, and keeps the accounts
// that say how many such guesses are worth their place in a step. It never sees a device.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace backplane {

// With the token before them they make 8, which the kernels for small batches take in one pass.
constexpr uint32_t most_drafted_tokens = 7;

// An earlier place where a text has the tokens that it ends with.
struct Repetition {
    // One that is longer predicts hardly better.
    static constexpr uint32_t longest = 8;

    uint32_t length = 0; // 0 if there is none
    size_t next = 0;     // the index of the token that followed there
};

// The longest, and of those the latest.
Repetition find_repetition(std::span<const int32_t> text);

// The text's last token, and then `count` that are drafted.
std::vector<int32_t> draft_after(std::span<const int32_t> text, const Repetition &repetition,
                                 uint32_t count);

class DraftAccounts {
public:
    DraftAccounts();

    // Whether a repetition foretold the token that came. That is known without drafting it.
    void add_outcome(uint32_t repetition_length, bool was_right);

    // A step of one answer, with no draft or with one of so many tokens.
    void add_step(uint32_t drafted, double seconds);

    // The length of draft that should give the most tokens in a second; 0 if none pays.
    uint32_t best_length(uint32_t repetition_length, uint32_t at_most) const;

private:
    std::array<double, Repetition::longest + 1> chances_{}; // of being right, by length
    std::array<double, most_drafted_tokens + 1> costs_{};   // in plain steps, by length of draft
    double plain_seconds_ = 0;
    uint64_t plain_steps_ = 0;
};

} // namespace backplane
