// Proposes how texts go on. One step verifies whole drafts, so each token of one that is right
// saves its answer a step, and a wrong one changes nothing.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "prefix_cache.hpp"

namespace backplane {

// With the token before them these make 8, which the kernels for small batches take in one pass.
constexpr uint32_t max_draft_tokens = 7;

// A step of more answers has no arithmetic to spare on any device.
constexpr uint32_t max_drafted_answers = 16;

struct Draft {
    uint64_t request;
    const PrefixKey &text; // which only ever grows for one request
    uint32_t max_length;
    std::vector<int32_t> tokens;
    uint32_t sequence = 0; // of the model
};

// Each call has one Draft for every answer of a step.
class Drafter {
public:
    virtual ~Drafter() = default;

    // Returns whether drafts are likely to pay now. It is asked before every step and must be
    // quick.
    virtual bool plan(std::span<const Draft> /*drafts*/) { return true; }

    // Fills in the tokens of the drafts that `plan` has just seen. Any of them may stay empty.
    virtual void write(std::span<Draft> drafts) = 0;

    // Learns the row of the model's hidden port at a position, whose next token the text now has.
    virtual void record_hidden(uint64_t /*request*/, size_t /*position*/,
                               std::span<const float> /*row*/) {}

    // Learns how long a step of answers alone took, with the writing of its `drafted` tokens.
    virtual void record_step(size_t /*answers*/, size_t /*drafted*/, double /*seconds*/) {}

    // Learns that a request has stopped running. It may not throw.
    virtual void forget(uint64_t /*request*/, const PrefixKey & /*text*/) {}
};

} // namespace backplane
