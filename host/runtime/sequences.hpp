// Tracks which cache pages each sequence holds. It never sees a tensor.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "model_graph.hpp"
#include "page_pool.hpp"

namespace backplane {

struct Growth {
    uint32_t sequence;
    size_t tokens;
    bool keeps_history = false; // so that a state can take back all those tokens but the first
};

struct PageCopy {
    uint32_t group;
    uint32_t from;
    uint32_t to;
};

// Any number names a sequence, which is empty until it grows. It has a page table for each group of
// caches. That table has a page for every 64 positions, of which a window keeps only the last ones,
// or else the one page of a recurrent state. Shared pages are copied on write.
class Sequences {
public:
    // `page_counts` runs parallel to `groups`. No step has more than `batch` tokens. Of the pages
    // for states, `history_pages` are kept free for their history.
    Sequences(std::span<const PageGroup> groups, std::span<const uint32_t> page_counts,
              uint32_t batch, uint32_t history_pages = 0);

    // Returns the number of an empty sequence that was not used recently.
    uint32_t unused_number();

    uint32_t length(uint32_t sequence) const;

    // The sequence must not be empty. Entries that a window has left behind are stale, and a
    // state's history follows its own page.
    std::span<const uint32_t> pages(uint32_t sequence, size_t group) const {
        return sequences_.at(sequence).tables[group].pages;
    }

    size_t group_count() const { return groups_.size(); }
    const PagePool &pool(size_t group) const { return groups_[group].pool; }

    // Returns whether the group has a page for every position, unlike a window or a state.
    bool keeps_whole_texts(size_t group) const {
        return !groups_[group].is_state() && groups_[group].window == 0;
    }

    // Without a state, the last token can be taken back; without a window too, any number.
    bool has_state() const;
    bool has_window() const;

    // Returns whether every window begins in the same page for both positions. A step from the one
    // to the other then frees no page that its first token saw, so any of its tokens can be taken
    // back.
    bool windows_stay(size_t first_position, size_t last_position) const;

    // Returns whether the sequence has all that it needs to go on from that length.
    bool can_rewind(uint32_t sequence, size_t length) const;

    // Returns the length that is left: at most the one asked for, and 0 if it cannot rewind. Any
    // history is freed.
    uint32_t truncate(uint32_t sequence, size_t length);

    // Returns the number of a new sequence that shares all the pages.
    uint32_t copy(uint32_t sequence);

    // Returns how many free pages of each group these take together, without any history.
    std::vector<size_t> pages_needed(std::span<const Growth> growths) const;

    // Returns a group that has fewer free pages than `needed` says, if there is one.
    std::optional<size_t> short_group(std::span<const size_t> needed) const;

    bool has_room(std::span<const Growth> growths) const;

    // While this is false, pages that have never been used do not count as free.
    void allow_new_pages(bool allows) { allows_new_pages_ = allows; }

    // Allocates what `grow` needs of the host's memory, so that it cannot fail.
    void reserve(const Growth &growth);

    // There must be room. Adds to `copies` what has to be done before the new tokens are written.
    void grow(const Growth &growth, std::vector<PageCopy> &copies);

    // Frees the pages behind each window, once the step that last reads them is queued.
    void slide_windows(uint32_t sequence);

private:
    struct Group : PageGroup {
        PagePool pool;

        bool is_state() const { return kind == BP_CACHE_STATE; }
        size_t table_size(size_t length) const;
        size_t first_visible_page(size_t position) const;
    };

    struct Table {
        std::vector<uint32_t> pages;
        size_t first_held = 0;
    };

    struct Sequence {
        uint32_t length = 0;
        std::vector<Table> tables; // by group
    };

    bool must_copy_last_page(const Sequence &sequence, size_t group) const;
    size_t usable_pages(size_t group) const;
    void forget_history(Sequence &sequence);

    std::vector<Group> groups_;
    uint32_t batch_;
    uint32_t history_pages_;
    size_t held_history_ = 0; // in pages
    std::unordered_map<uint32_t, Sequence> sequences_;
    uint32_t next_number_ = 0;
    bool allows_new_pages_ = true;
};

} // namespace backplane
