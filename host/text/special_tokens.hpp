// Finds the tokens that are taken from text as a whole, before anything is cut or merged.
#pragma once

#include <array>
#include <bitset>
#include <functional>
#include <set>

#include "vocabulary.hpp"

namespace backplane {

class SpecialTokens {
public:
    // It includes the white space that some tokens swallow.
    struct Match {
        size_t start;
        size_t end;
        int32_t id;
    };
    using Filter = std::function<bool(const Match &)>; // before any white space is included

    // The vocabulary must outlive this.
    SpecialTokens(const Metadata &metadata, const Vocabulary &vocabulary);

    // Of those that `counts` admits, the leftmost at or after `from`, and of those the longest. It
    // is also asked about normal tokens that are tags, since some of them are markers.
    std::optional<Match> find_first(std::string_view text, size_t from, const Filter &counts) const;

private:
    Match with_spaces(Match match, std::string_view text, size_t from) const;

    const Vocabulary &vocabulary_;
    std::set<int32_t> strip_left_;
    std::set<int32_t> strip_right_;
    std::bitset<1 << 16> starts_a_token_; // by the first two bytes
    std::array<std::set<size_t, std::greater<>>, 256> lengths_by_first_byte_;
};

} // namespace backplane
