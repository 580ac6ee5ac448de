// A small model that drafts.
#pragma once

#include "engine.hpp"
#include "guesser.hpp"

namespace backplane {

// The batch of a draft model. It reads a long prompt over several steps, so that no stream stalls.
constexpr uint32_t max_draft_model_tokens = 256;

// Throws std::invalid_argument unless the two models give the same ids to nearly all their tokens.
void check_same_vocabulary(const Model &model, const Model &draft_model);

class DraftModel final : public Guesser {
public:
    // The engine must take a sequence for each draft. Its sequences must be empty, and are so again
    // afterwards.
    DraftModel(Engine &engine, uint32_t vocabulary_size);
    ~DraftModel() override;

    // A draft whose text the model has not read yet gets no token.
    bool extend(std::span<Draft> drafts) override;

private:
    struct Reading {
        uint32_t sequence;

        // A window or a state cannot take guesses back, so they go to this copy of the sequence.
        std::optional<uint32_t> fork;
    };

    bool can_begin(const Draft &draft) const override;
    void rewind(uint64_t request, size_t length) override;
    void release(uint64_t request, const PrefixKey &text) override;

    std::optional<Feed> next_feed(const Draft &draft, std::vector<int32_t> &tokens);
    bool make_room(std::span<const Feed> feeds);

    Engine &engine_;
    Sequences &sequences_;
    PrefixCache prefixes_;
    std::map<uint64_t, Reading> readings_; // by request
};

} // namespace backplane
