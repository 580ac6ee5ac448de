// Drafts by decoding greedily with something small. How sure that is of a token tells how likely
// the model is to take it.
#pragma once

#include <map>

#include "draft_costs.hpp"

namespace backplane {

class Guesser {
public:
    // No token from `vocabulary_size` on is drafted.
    explicit Guesser(uint32_t vocabulary_size);
    virtual ~Guesser() = default;

    Guesser(const Guesser &) = delete;
    Guesser &operator=(const Guesser &) = delete;

    // Learns from the text how right the request's last draft was, and begins an empty one.
    void begin(const Draft &draft);

    // Returns the chances of the tokens that have been written since then, and after those the
    // usual ones, as far as the draft could still grow.
    DraftChances chances(const Draft &draft) const;

    // Adds a token to each draft that can take one. Returns false if the step had to read so much
    // that its time is not the usual one.
    virtual bool extend(std::span<Draft> drafts) = 0;

    // See Drafter.
    virtual void record_hidden(uint64_t /*request*/, size_t /*position*/,
                               std::span<const float> /*row*/) {}

    // Returns whether it must read the texts now even if it does not draft, which the next does.
    virtual bool is_behind() const { return false; }
    virtual void catch_up(std::span<const Draft> /*drafts*/) {}

    // Expects a little more of it, so that one that did not pay is tried again some time.
    void hope();

    void forget(uint64_t request, const PrefixKey &text);

protected:
    struct Guess {
        int32_t token;
        size_t sureness; // the tenth in which its probability lies
    };

    struct Attempt {
        size_t text_length = 0; // before the guesses
        std::vector<Guess> guesses;
        bool can_grow = true;
    };

    Attempt &attempt(const Draft &draft) { return attempts_.at(draft.request); }

    // Lets the attempt grow further, unless the guess is no token of the model or not a number.
    void add_guess(Draft &draft, int32_t token, double probability);

    virtual bool can_begin(const Draft &draft) const = 0;

    // Drops what it has made of the request's text from `length` on.
    virtual void rewind(uint64_t /*request*/, size_t /*length*/) {}

    // Drops all of it.
    virtual void release(uint64_t request, const PrefixKey &text) = 0;

private:
    static constexpr size_t sureness_levels = 10;

    void settle(uint64_t request, const PrefixKey &text);

    uint32_t vocabulary_size_;
    std::map<uint64_t, Attempt> attempts_;                   // by request
    std::array<double, sureness_levels> chance_by_sureness_; // that a guess is right
    double usual_chance_;
};

} // namespace backplane
