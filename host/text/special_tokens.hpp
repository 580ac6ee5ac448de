// Finds the tokens that are taken from text as a whole, before anything is cut or merged.
#pragma once

#include <array>
#include <functional>
#include <set>

#include "vocabulary.hpp"

namespace backplane {

class SpecialTokens {
public:
    struct Match {
        size_t start;
        size_t end;
        int32_t id;
    };
    using Filter = std::function<bool(size_t offset, size_t length)>;

    // The vocabulary must outlive this.
    explicit SpecialTokens(const Vocabulary &vocabulary);

    // The leftmost at or after `from`, and of those the longest. User-defined tokens always count.
    std::optional<Match> find_first(std::string_view text, size_t from,
                                    const Filter &allows_control) const;

private:
    const Vocabulary &vocabulary_;
    std::array<std::set<size_t, std::greater<>>, 256> lengths_by_first_byte_;
};

} // namespace backplane
