#include "pair_merger.hpp"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <string>

#include "utf8.hpp"

namespace backplane {

void PairMerger::offer_pair(std::string_view word, uint32_t start) {
    const uint32_t left = symbols_[start].length;
    const uint32_t right = symbols_[start + left].length;
    if (right == 0) {
        return;
    }
    if (const auto rank = rank_(word.substr(start, left), word.substr(start + left, right))) {
        heap_.push_back({*rank, start, left + right});
        std::push_heap(heap_.begin(), heap_.end(), std::greater<>());
    }
}

const std::vector<std::string_view> &PairMerger::merge(std::string_view word) {
    if (word.size() >= std::numeric_limits<uint32_t>::max()) {
        throw std::runtime_error("a word of the text exceeds the limit of 4 GiB");
    }
    symbols_.assign(word.size() + 1, {});
    for (uint32_t start = 0, previous = 0; start < word.size();) {
        const auto length = static_cast<uint32_t>(first_character(word.substr(start)).length);
        symbols_[start] = {length, previous};
        if (start > 0) {
            offer_pair(word, previous);
        }
        previous = start;
        start += length;
    }

    while (!heap_.empty()) {
        std::pop_heap(heap_.begin(), heap_.end(), std::greater<>());
        const Candidate best = heap_.back();
        heap_.pop_back();

        Symbol &left = symbols_[best.start];
        Symbol &right = symbols_[best.start + left.length];
        if (left.length + right.length != best.length) {
            continue; // one of the two has joined another since the offer
        }
        left.length = best.length;
        right.length = 0;
        symbols_[best.start + best.length].previous = best.start;
        if (best.start > 0) {
            offer_pair(word, left.previous);
        }
        offer_pair(word, best.start);
    }

    result_.clear();
    for (size_t start = 0; start < word.size(); start += symbols_[start].length) {
        result_.push_back(word.substr(start, symbols_[start].length));
    }
    return result_;
}

PairMerger::Rank rank_in(const StringIndex &merges) {
    return [&merges, pair = std::string()](std::string_view left, std::string_view right) mutable {
        const auto rank = merges.find(pair.assign(left).append(1, ' ').append(right));
        return rank ? std::optional(static_cast<float>(*rank)) : std::nullopt;
    };
}

} // namespace backplane
