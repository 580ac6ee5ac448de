// A small model drafts by decoding greedily. How sure it is of a token tells how likely the large
// one is to take it.
#pragma once

#include <map>

#include "draft_costs.hpp"
#include "engine.hpp"

namespace backplane {

// The batch of a draft model. It reads a long prompt over several steps, so that no stream stalls.
constexpr uint32_t max_draft_model_tokens = 256;

// Throws std::invalid_argument unless the two models give the same ids to nearly all their tokens.
void check_same_vocabulary(const Model &model, const Model &draft_model);

class DraftModel {
public:
    // The engine must take a sequence for each draft. Its sequences must be empty, and are so again
    // afterwards. No token from `vocabulary_size` on is drafted.
    DraftModel(Engine &engine, uint32_t vocabulary_size);
    ~DraftModel();

    DraftModel(const DraftModel &) = delete;
    DraftModel &operator=(const DraftModel &) = delete;

    // Learns from the text how right the request's last draft was, and begins an empty one.
    void begin(const Draft &draft);

    // Returns the chances of the tokens that have been written since then, and after those the
    // usual ones, as far as the draft could still grow.
    DraftChances chances(const Draft &draft) const;

    // Adds a token to each draft that can take one. A draft whose text the model has not read yet
    // gets none. Returns false if the step had to read so much that its time is not the usual one.
    bool extend(std::span<Draft> drafts);

    // Expects a little more of the model, so that one that did not pay is tried again some time.
    void hope();

    void forget(uint64_t request, const PrefixKey &text);

private:
    static constexpr size_t sureness_levels = 10;

    struct Guess {
        int32_t token;
        size_t sureness; // the tenth in which the model's probability for the token lies
    };

    struct Answer {
        std::optional<uint32_t> sequence;

        // A window or a state cannot take guesses back, so they go to this copy of the sequence.
        std::optional<uint32_t> fork;

        size_t text_length = 0; // before the guesses
        std::vector<Guess> guesses;
        bool can_grow = true;
    };

    void settle(Answer &answer, const PrefixKey &text);
    std::optional<Feed> next_feed(const Draft &draft, Answer &answer, std::vector<int32_t> &tokens);
    bool make_room(std::span<const Feed> feeds);

    Engine &engine_;
    Sequences &sequences_;
    uint32_t vocabulary_size_;
    PrefixCache prefixes_;
    std::map<uint64_t, Answer> answers_;                     // by request
    std::array<double, sureness_levels> chance_by_sureness_; // that a guess is right
    double usual_chance_;
};

} // namespace backplane
