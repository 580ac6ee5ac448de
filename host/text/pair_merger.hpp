// Byte-pair encoding, which both kinds of vocabulary use with their own ranks.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "string_index.hpp"

namespace backplane {

// Starts from a word's characters and keeps joining the neighbours of the lowest rank, the
// leftmost of equals first. Takes O(n log n) for a word of n characters.
class PairMerger {
public:
    // Gives nothing for neighbours that do not join. `right` follows `left` in memory.
    using Rank = std::function<std::optional<float>(std::string_view left, std::string_view right)>;

    explicit PairMerger(Rank rank) : rank_(std::move(rank)) {}

    // The result views `word`, and lasts until the next call.
    const std::vector<std::string_view> &merge(std::string_view word);

private:
    // Symbols are named by the offset at which they start.
    struct Symbol {
        uint32_t length = 0; // 0 where none starts
        uint32_t previous = 0;
    };
    struct Candidate {
        float rank;
        uint32_t start;
        uint32_t length; // of the two together

        auto operator<=>(const Candidate &) const = default;
    };

    void offer_pair(std::string_view word, uint32_t start);

    Rank rank_;
    std::vector<Symbol> symbols_; // [word.size() + 1]; the last is always empty
    std::vector<Candidate> heap_;
    std::vector<std::string_view> result_;
};

// By the place of "left right" in a list, which must outlive the result. Merges are looked up as
// they are stored, so that start-up need not parse them.
PairMerger::Rank rank_in(const StringIndex &merges);

} // namespace backplane
