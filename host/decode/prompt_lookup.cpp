#include "prompt_lookup.hpp"

#include <algorithm>

namespace backplane {
namespace {

// A text changes within a few sentences, so the newest outcome weighs this much.
constexpr double outcome_weight = 1.0 / 16;

} // namespace

Repetition find_repetition(std::span<const int32_t> text) {
    Repetition best;
    for (size_t next = text.size(); next-- > 1 && best.length < Repetition::longest;) {
        uint32_t length = 0;
        while (length < std::min<size_t>(next, Repetition::longest) &&
               text[next - 1 - length] == text[text.size() - 1 - length]) {
            ++length;
        }
        if (length > best.length) {
            best = {length, next};
        }
    }
    return best;
}

// A draft that reaches the end of the text goes round again.
std::vector<int32_t> draft_after(std::span<const int32_t> text, const Repetition &repetition,
                                 uint32_t count) {
    const std::span<const int32_t> continuation = text.subspan(repetition.next);
    std::vector<int32_t> tokens;
    for (uint32_t i = 0; i < count; ++i) {
        tokens.push_back(continuation[i % continuation.size()]);
    }
    return tokens;
}

PromptLookup::PromptLookup() {
    for (uint32_t length = 0; length < chances_.size(); ++length) {
        chances_[length] = length / (length + 4.0); // a prior, which the text soon replaces
    }
}

// Each token since the last call tells whether the repetition before it was right, without having
// been drafted. After a pause, the tokens that were missed are skipped, since each would cost a
// search of the whole text.
DraftChances PromptLookup::chances(const Draft &draft) {
    const std::span<const int32_t> text = draft.text.tokens;
    auto &[seen, repetition] = texts_[draft.request];
    if (seen == 0 || text.size() - seen > 1 + max_draft_tokens) {
        seen = text.size() - 1;
        repetition = {};
    }
    while (seen < text.size()) {
        if (repetition.length != 0) {
            move_towards(chances_[repetition.length], text[seen] == text[repetition.next] ? 1 : 0,
                         outcome_weight);
        }
        repetition = find_repetition(text.first(++seen));
    }

    DraftChances chances{};
    double chance = 1;
    for (uint32_t at = 0; repetition.length != 0 && at < draft.max_length; ++at) {
        chance *= chances_[std::min(repetition.length + at, Repetition::longest)];
        chances[at] = chance;
    }
    return chances;
}

} // namespace backplane
