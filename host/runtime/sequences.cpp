#include "sequences.hpp"

#include <algorithm>
#include <bit>

#include "placement.hpp"

namespace backplane {

size_t Sequences::Group::table_size(size_t length) const {
    return is_state() ? std::min<size_t>(length, 1) : pages_for(static_cast<uint32_t>(length));
}

size_t Sequences::Group::first_visible_page(size_t position) const {
    return window == 0 || position < window ? 0 : (position + 1 - window) / BP_PAGE_TOKENS;
}

Sequences::Sequences(std::span<const PageGroup> groups, std::span<const uint32_t> page_counts,
                     uint32_t batch)
    : batch_(batch) {
    for (size_t group = 0; group < groups.size(); ++group) {
        groups_.push_back({groups[group], PagePool(page_counts[group])});
    }
}

uint32_t Sequences::unused_number() {
    while (sequences_.contains(next_number_)) {
        ++next_number_;
    }
    return next_number_++;
}

uint32_t Sequences::length(uint32_t sequence) const {
    const auto found = sequences_.find(sequence);
    return found == sequences_.end() ? 0 : found->second.length;
}

bool Sequences::has_state() const {
    return std::ranges::any_of(groups_, &Group::is_state);
}

bool Sequences::has_window() const {
    return std::ranges::any_of(groups_, [](const Group &group) { return group.window != 0; });
}

bool Sequences::windows_stay(size_t first_position, size_t last_position) const {
    return std::ranges::all_of(groups_, [&](const Group &group) {
        return group.first_visible_page(first_position) == group.first_visible_page(last_position);
    });
}

bool Sequences::can_rewind(uint32_t sequence, size_t length) const {
    if (const uint32_t held = this->length(sequence); length == 0 || length >= held) {
        return length <= held;
    }
    const std::vector<Table> &tables = sequences_.at(sequence).tables;
    for (size_t group = 0; group < groups_.size(); ++group) {
        if (groups_[group].is_state() ||
            groups_[group].first_visible_page(length) < tables[group].first_held) {
            return false;
        }
    }
    return true;
}

uint32_t Sequences::truncate(uint32_t sequence, size_t length) {
    if (const uint32_t held = this->length(sequence); length >= held) {
        if (held == 0) {
            sequences_.erase(sequence); // which may have been reserved
        }
        return held;
    }
    const uint32_t kept = can_rewind(sequence, length) ? static_cast<uint32_t>(length) : 0;
    Sequence &cut = sequences_.at(sequence);
    cut.length = kept;
    for (size_t group = 0; group < groups_.size(); ++group) {
        auto &[pages, first_held] = cut.tables[group];
        while (pages.size() > std::max(groups_[group].table_size(kept), first_held)) {
            groups_[group].pool.release(pages.back());
            pages.pop_back();
        }
    }
    if (kept == 0) {
        sequences_.erase(sequence);
    }
    return kept;
}

uint32_t Sequences::copy(uint32_t sequence) {
    const uint32_t number = unused_number();
    if (length(sequence) != 0) {
        const Sequence &made = sequences_.emplace(number, sequences_.at(sequence)).first->second;
        for (size_t group = 0; group < groups_.size(); ++group) {
            const auto &[pages, first_held] = made.tables[group];
            for (const uint32_t page : std::span(pages).subspan(first_held)) {
                groups_[group].pool.share(page);
            }
        }
    }
    return number;
}

bool Sequences::must_copy_last_page(const Sequence &sequence, size_t group) const {
    const uint32_t held = sequence.length;
    return (groups_[group].is_state() ? held : held % BP_PAGE_TOKENS) != 0 &&
           groups_[group].pool.is_shared(sequence.tables[group].pages.back());
}

std::vector<size_t> Sequences::pages_needed(std::span<const Growth> growths) const {
    std::vector<size_t> needed(groups_.size());
    const Sequence empty;
    for (const auto &[number, tokens] : growths) {
        const auto found = sequences_.find(number);
        const Sequence &sequence = found == sequences_.end() ? empty : found->second;
        for (size_t index = 0; tokens != 0 && index < groups_.size(); ++index) {
            const Group &group = groups_[index];
            // A window slides on after each step.
            const size_t max_tokens = group.window == 0 ? SIZE_MAX : size_t{group.window} + batch_;
            needed[index] += group.table_size(sequence.length + std::min(tokens, max_tokens)) -
                             group.table_size(sequence.length) +
                             (must_copy_last_page(sequence, index) ? 1 : 0);
        }
    }
    return needed;
}

std::optional<size_t> Sequences::short_group(std::span<const size_t> needed) const {
    for (size_t group = 0; group < groups_.size(); ++group) {
        const PagePool &pool = groups_[group].pool;
        if (needed[group] > (allows_new_pages_ ? pool.free_count() : pool.reusable_count())) {
            return group;
        }
    }
    return std::nullopt;
}

void Sequences::reserve(const Growth &growth) {
    Sequence &sequence = sequences_[growth.sequence];
    sequence.tables.resize(groups_.size());
    for (size_t group = 0; group < groups_.size(); ++group) {
        sequence.tables[group].pages.reserve(
            std::bit_ceil(groups_[group].table_size(sequence.length + growth.tokens)));
    }
}

void Sequences::grow(const Growth &growth, std::vector<PageCopy> &copies) {
    Sequence &grown = sequences_[growth.sequence];
    grown.tables.resize(groups_.size());
    for (uint32_t group = 0; group < groups_.size(); ++group) {
        PagePool &pool = groups_[group].pool;
        std::vector<uint32_t> &pages = grown.tables[group].pages;
        if (must_copy_last_page(grown, group)) {
            copies.push_back({group, pages.back(), pool.take()});
            pool.release(pages.back());
            pages.back() = copies.back().to;
        }
        while (pages.size() < groups_[group].table_size(grown.length + growth.tokens)) {
            pages.push_back(pool.take());
        }
    }
    grown.length += static_cast<uint32_t>(growth.tokens);
}

// What the last token saw stays, so that it can be taken back.
void Sequences::slide_windows(uint32_t sequence) {
    Sequence &slid = sequences_.at(sequence);
    for (size_t group = 0; group < groups_.size(); ++group) {
        auto &[pages, first_held] = slid.tables[group];
        while (first_held < groups_[group].first_visible_page(slid.length - 1)) {
            groups_[group].pool.release(pages[first_held++]);
        }
    }
}

} // namespace backplane
