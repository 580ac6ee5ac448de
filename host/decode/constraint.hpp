// Restricts an answer to the tokens that some rule allows, such as a grammar.
#pragma once

#include <cstdint>
#include <span>

namespace backplane {

// One object follows one answer. Its calls never overlap, but may come from different threads. A
// call that throws ends that answer alone.
class Constraint {
public:
    virtual ~Constraint() = default;

    // Returns the tokens that may come next: token t may if bit t % 32 of word t / 32 is set. The
    // mask covers the model's vocabulary, and stays valid until the next call. An empty one allows
    // every token.
    virtual std::span<const uint32_t> mask() = 0;

    // Moves on by a token that the last mask allowed.
    virtual void accept(int32_t token) = 0;
};

} // namespace backplane
