// Proposes how a text goes on. One step verifies a whole draft, so each token of it that is right
// saves a step, and a wrong one changes nothing.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace backplane {

// With the token before them these make 8, which the kernels for small batches take in one pass.
constexpr uint32_t max_draft_tokens = 7;

class Drafter {
public:
    virtual ~Drafter() = default;

    // Returns how many tokens, up to `max_length`, are worth drafting after `text`. It is asked
    // before every step and must be quick. The text of one `request` only ever grows.
    virtual uint32_t draft_length(uint64_t request, std::span<const int32_t> text,
                                  uint32_t max_length) = 0;

    // Returns that many tokens, for the text that `draft_length` has just seen.
    virtual std::vector<int32_t> draft(std::span<const int32_t> text, uint32_t length) = 0;

    // Learns how long a step of one answer took, with a draft of `length` tokens or of none.
    virtual void record_step(uint32_t length, double seconds) = 0;
};

} // namespace backplane
