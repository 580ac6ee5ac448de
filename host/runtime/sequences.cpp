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
                     uint32_t batch, uint32_t history_pages)
    : batch_(batch), history_pages_(history_pages) {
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
        if (groups_[group].is_state()
                ? this->length(sequence) - length >= tables[group].pages.size()
                : groups_[group].first_visible_page(length) < tables[group].first_held) {
            return false;
        }
    }
    return true;
}

void Sequences::forget_history(Sequence &sequence) {
    for (size_t group = 0; group < sequence.tables.size(); ++group) {
        std::vector<uint32_t> &pages = sequence.tables[group].pages;
        for (; groups_[group].is_state() && pages.size() > 1; pages.pop_back()) {
            groups_[group].pool.release(pages.back());
            --held_history_;
        }
    }
}

uint32_t Sequences::truncate(uint32_t sequence, size_t length) {
    const uint32_t held = this->length(sequence);
    if (held == 0) {
        sequences_.erase(sequence); // which may have been reserved
        return 0;
    }
    length = std::min<size_t>(length, held);
    const uint32_t kept = can_rewind(sequence, length) ? static_cast<uint32_t>(length) : 0;
    Sequence &cut = sequences_.at(sequence);
    for (size_t group = 0; group < groups_.size() && kept != 0; ++group) {
        if (std::vector<uint32_t> &pages = cut.tables[group].pages; groups_[group].is_state()) {
            std::swap(pages[0], pages[held - kept]);
        }
    }
    forget_history(cut);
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
        forget_history(sequences_.at(sequence));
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
    const Group &own = groups_[group];
    return (own.is_state() ? held : held % BP_PAGE_TOKENS) != 0 &&
           own.pool.is_shared(sequence.tables[group].pages[own.table_size(held) - 1]);
}

std::vector<size_t> Sequences::pages_needed(std::span<const Growth> growths) const {
    std::vector<size_t> needed(groups_.size());
    const Sequence empty;
    for (const auto &[number, tokens, keeps_history] : growths) {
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

size_t Sequences::usable_pages(size_t group) const {
    const PagePool &pool = groups_[group].pool;
    return allows_new_pages_ ? pool.free_count() : pool.reusable_count();
}

std::optional<size_t> Sequences::short_group(std::span<const size_t> needed) const {
    const size_t kept_free = history_pages_ - std::min<size_t>(history_pages_, held_history_);
    for (size_t group = 0; group < groups_.size(); ++group) {
        if (needed[group] > usable_pages(group) ||
            (groups_[group].is_state() && needed[group] != 0 &&
             needed[group] + kept_free > groups_[group].pool.free_count())) {
            return group;
        }
    }
    return std::nullopt;
}

bool Sequences::has_room(std::span<const Growth> growths) const {
    const std::vector<size_t> needed = pages_needed(growths);
    size_t history = 0;
    for (const Growth &growth : growths) {
        history += growth.keeps_history ? growth.tokens - 1 : 0;
    }
    for (size_t group = 0; group < groups_.size(); ++group) {
        if (groups_[group].is_state() && needed[group] + history > usable_pages(group)) {
            return false;
        }
    }
    return !short_group(needed);
}

void Sequences::reserve(const Growth &growth) {
    Sequence &sequence = sequences_[growth.sequence];
    sequence.tables.resize(groups_.size());
    for (size_t group = 0; group < groups_.size(); ++group) {
        sequence.tables[group].pages.reserve(
            groups_[group].is_state()
                ? BP_MAX_HISTORY + 1
                : std::bit_ceil(groups_[group].table_size(sequence.length + growth.tokens)));
    }
}

void Sequences::grow(const Growth &growth, std::vector<PageCopy> &copies) {
    Sequence &grown = sequences_[growth.sequence];
    grown.tables.resize(groups_.size());
    forget_history(grown);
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
        while (groups_[group].is_state() && growth.keeps_history && pages.size() < growth.tokens) {
            pages.push_back(pool.take());
            ++held_history_;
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
