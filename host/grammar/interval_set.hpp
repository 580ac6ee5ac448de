// A set of characters, or of token ids.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace backplane::grammar {

struct Interval {
    uint32_t first = 0;
    uint32_t last = 0;

    auto operator<=>(const Interval &) const = default;
};

class IntervalSet {
public:
    IntervalSet() = default;
    IntervalSet(std::initializer_list<Interval> intervals) : IntervalSet(std::vector(intervals)) {}

    // Takes the intervals in any order, and they may overlap.
    explicit IntervalSet(std::vector<Interval> intervals) {
        std::ranges::sort(intervals);
        for (const Interval interval : intervals) {
            if (!intervals_.empty() && interval.first <= uint64_t{intervals_.back().last} + 1) {
                intervals_.back().last = std::max(intervals_.back().last, interval.last);
            } else {
                intervals_.push_back(interval);
            }
        }
    }

    // They are in ascending order, and do not touch.
    const std::vector<Interval> &intervals() const { return intervals_; }

    // Returns the numbers up to `last` that are not in the set.
    IntervalSet complement(uint32_t last) const {
        IntervalSet result;
        uint32_t first = 0;
        for (const Interval interval : intervals_) {
            if (interval.first > first) {
                result.intervals_.push_back({first, interval.first - 1});
            }
            first = interval.last + 1;
        }
        if (first <= last) {
            result.intervals_.push_back({first, last});
        }
        return result;
    }

    bool overlaps(Interval other) const {
        const auto next = first_reaching(other.first);
        return next != intervals_.end() && next->first <= other.last;
    }

    bool covers(Interval other) const {
        const auto next = first_reaching(other.last);
        return next != intervals_.end() && next->first <= other.first;
    }

    bool contains(uint32_t number) const { return covers({number, number}); }

    bool operator<(const IntervalSet &other) const { return intervals_ < other.intervals_; }

private:
    std::vector<Interval>::const_iterator first_reaching(uint32_t number) const {
        return std::ranges::lower_bound(intervals_, number, {}, &Interval::last);
    }

    std::vector<Interval> intervals_;
};

} // namespace backplane::grammar
