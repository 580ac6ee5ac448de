// Prompt lookup drafts what followed the last time that the text ended as it does now.
#pragma once

#include <map>

#include "draft_costs.hpp"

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

class PromptLookup {
public:
    PromptLookup();

    // Finds the text's repetition, and returns the chances of a draft that follows it.
    DraftChances chances(const Draft &draft);

    // Writes that many tokens after the repetition that `chances` has just found.
    void write(Draft &draft, uint32_t length) const {
        draft.tokens = draft_after(draft.text.tokens, texts_.at(draft.request).repetition, length);
    }

    void forget(uint64_t request) { texts_.erase(request); }

private:
    // The first `length` tokens of a text end with this repetition.
    struct Seen {
        size_t length = 0;
        Repetition repetition;
    };

    std::array<double, Repetition::longest + 1> chances_{}; // of the next token, by length
    std::map<uint64_t, Seen> texts_;                        // by request
};

} // namespace backplane
