#include "prefix_cache.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

namespace backplane {
namespace {

// Entries hold memory that the CPU would otherwise never touch, so their number follows the load.
// One with a window or a state takes more than a short text does.
constexpr size_t min_entries = 256;
constexpr size_t min_checkpoints = 128;
constexpr size_t entries_per_request = 4;

// A checkpoint where the next branch is expected is worth this many others.
constexpr double branch_worth = 8;

// Keys are ordered by the first position at which they differ, so those that share a beginning are
// neighbours.
bool precedes(const PrefixKey &a, const PrefixKey &b, size_t common) {
    if (a.subgraph != b.subgraph || a.scope != b.scope) {
        return std::tie(a.subgraph, a.scope) < std::tie(b.subgraph, b.scope);
    }
    if (common == a.tokens.size() || common == b.tokens.size()) {
        return a.tokens.size() < b.tokens.size();
    }
    const auto symbol = [common](const PrefixKey &key) {
        const auto digest = key.digests.find(common);
        return std::pair(key.tokens[common], digest == key.digests.end()
                                                 ? std::optional<std::string_view>()
                                                 : digest->second);
    };
    return symbol(a) < symbol(b);
}

// Whole blocks go through memcmp, which is many times as fast as a loop that may end anywhere.
size_t common_tokens(std::span<const int32_t> a, std::span<const int32_t> b, size_t same) {
    constexpr size_t block = 128;
    while (same + block <= std::min(a.size(), b.size()) &&
           std::memcmp(&a[same], &b[same], block * sizeof(int32_t)) == 0) {
        same += block;
    }
    return std::ranges::mismatch(a.subspan(same), b.subspan(same)).in1 - a.begin();
}

} // namespace

void PrefixKey::append(const Span &span) {
    if (!span.digest.empty()) {
        digests[tokens.size()] = span.digest;
        digests[tokens.size() + span.tokens.size()] = {};
    }
    tokens.insert(tokens.end(), span.tokens.begin(), span.tokens.end());
}

size_t common_length(const PrefixKey &a, const PrefixKey &b, size_t known) {
    if (a.scope != b.scope || a.subgraph != b.subgraph) {
        return 0;
    }
    const auto [in_a, in_b] = std::ranges::mismatch(a.digests, b.digests);
    return std::min({common_tokens(a.tokens, b.tokens, known),
                     in_a == a.digests.end() ? SIZE_MAX : in_a->first,
                     in_b == b.digests.end() ? SIZE_MAX : in_b->first});
}

// ---- The order of the keys ----

// Every key between the two bounds of the search shares what both of those do.
PrefixCache::Gap PrefixCache::gap_for(const PrefixKey &key) const {
    Gap gap;
    for (size_t end = order_.size(); gap.position < end;) {
        const size_t middle = std::midpoint(gap.position, end);
        const PrefixKey &other = order_[middle].entry->key;
        const auto common = static_cast<uint32_t>(
            common_length(other, key, std::min(gap.common_before, gap.common_after)));
        if (precedes(other, key, common)) {
            gap.position = middle + 1;
            gap.common_before = common;
        } else {
            end = middle;
            gap.common_after = common;
        }
    }
    return gap;
}

size_t PrefixCache::position_of(Entries::iterator entry) const {
    const auto is_it = [&](const Place &place) { return &*place.entry == &*entry; };
    return std::ranges::find_if(order_, is_it) - order_.begin();
}

// Calls `visit` with each place and the length that it shares with the key, the longest first,
// until that returns false or nothing is shared.
template <class Visit>
void PrefixCache::visit_nearest(const PrefixKey &key, Visit visit) const {
    auto [after, common_before, common_after] = gap_for(key);
    size_t before = after; // one beyond the next place in that direction
    for (bool goes_on = true; goes_on && (common_before != 0 || common_after != 0);) {
        if (common_before >= common_after) {
            goes_on = visit(order_[--before], common_before);
            common_before = std::min(common_before, order_[before].common);
        } else {
            goes_on = visit(order_[after++], common_after);
            common_after =
                after == order_.size() ? 0 : std::min(common_after, order_[after].common);
        }
    }
}

// There must be room in `order_`, so that this cannot fail.
void PrefixCache::insert(Entries::iterator entry, uint32_t length) {
    const auto [position, common_before, common_after] = gap_for(entry->key);
    if (position < order_.size()) {
        order_[position].common = common_after;
    }
    order_.insert(order_.begin() + static_cast<ptrdiff_t>(position),
                  {entry, common_before, length});
}

void PrefixCache::erase(size_t position) {
    if (position + 1 < order_.size()) {
        uint32_t &next = order_[position + 1].common;
        next = std::min(next, order_[position].common);
    }
    order_.erase(order_.begin() + static_cast<ptrdiff_t>(position));
}

// ---- Entries ----

PrefixCache::~PrefixCache() {
    for (const Entry &entry : saved_) {
        sequences_.truncate(entry.sequence, 0);
    }
}

void PrefixCache::add_running(uint32_t sequence, const PrefixKey &key, bool branches) {
    order_.reserve(std::bit_ceil(order_.size() + 1));
    Entries added(1, {.sequence = sequence, .key = key, .branches = branches});
    const auto entry = running_[sequence] = added.begin();
    borrowed_.splice(borrowed_.end(), added);
    insert(entry, 0);
    ++starts_;
    peak_running_ = std::max(peak_running_, running_.size());
}

void PrefixCache::remove_running(uint32_t sequence) {
    if (const auto node = running_.extract(sequence)) {
        erase(position_of(node.mapped()));
        borrowed_.erase(node.mapped());
    }
}

void PrefixCache::save(uint32_t sequence, const PrefixKey &key) noexcept {
    try {
        if (const auto held = std::span(key.tokens).first(sequences_.length(sequence));
            !held.empty()) {
            add_saved(sequence, {key.scope, key.subgraph, {held.begin(), held.end()}, key.digests});
        }
    } catch (const std::bad_alloc &) {
        return; // The text is computed again if it is needed.
    }
}

// An entry is of no use beside another that can rewind to it.
void PrefixCache::add_saved(uint32_t sequence, PrefixKey key) {
    const size_t length = key.tokens.size();
    std::optional<Entries::iterator> covering;
    std::vector<Entries::iterator> covered;
    visit_nearest(key, [&](const Place &place, size_t common) {
        if (place.length >= length && common == length &&
            sequences_.can_rewind(place.entry->sequence, length)) {
            covering = place.entry;
        } else if (place.length != 0 && place.length <= common &&
                   sequences_.can_rewind(sequence, place.length)) {
            covered.push_back(place.entry);
        }
        return !covering;
    });
    if (covering) {
        touch(*covering);
        return;
    }
    order_.reserve(std::bit_ceil(order_.size() + 1));
    Entries added;
    const auto running = running_.find(sequence);
    added.push_back({.key = std::move(key),
                     .last_use = starts_,
                     .origin = sequence,
                     .branches = running != running_.end() && running->second->branches});
    added.back().sequence = sequences_.copy(sequence);
    insert(added.begin(), static_cast<uint32_t>(length));
    saved_.splice(saved_.end(), added);
    for (const Entries::iterator entry : covered) {
        drop(position_of(entry));
    }

    const bool are_checkpoints = sequences_.has_state() || sequences_.has_window();
    if (saved_.size() > std::max(are_checkpoints ? min_checkpoints : min_entries,
                                 entries_per_request * peak_running_)) {
        drop(are_checkpoints ? least_useful() : position_of(saved_.begin()));
    }
}

PrefixMatch PrefixCache::find(const PrefixKey &prompt, size_t max_length) {
    PrefixMatch match;
    const Place *best = nullptr;
    std::optional<uint32_t> left_origin; // of the last saved text that the prompt leaves
    visit_nearest(prompt, [&](const Place &place, size_t common) {
        common = std::min(common, max_length);
        const uint32_t sequence = place.entry->sequence;
        const size_t held = place.length != 0 ? place.length : sequences_.length(sequence);
        if (place.length == 0 && common > std::max(held, match.coming.length)) {
            match.coming = {sequence, common};
        }
        const size_t shared = std::min(common, held);
        match.common = std::max(match.common, shared);
        if (shared > match.start.length && sequences_.can_rewind(sequence, shared)) {
            match.start = {sequence, shared};
            best = &place;
        }
        if (place.length > common) {
            match.branches |= left_origin && left_origin != place.entry->origin;
            left_origin = place.entry->origin;
        }
        return common > match.start.length;
    });
    if (match.coming.length < match.start.length + min_shared_tokens) {
        match.coming = {};
    }
    match.branches |= !best;
    if (best && best->length != 0) {
        touch(best->entry);
        match.branches |= left_origin && left_origin != best->entry->origin;
        best->entry->branches &= !match.branches;
    }
    return match;
}

void PrefixCache::touch(Entries::iterator entry) {
    entry->last_use = starts_;
    saved_.splice(saved_.end(), saved_, entry);
}

// ---- Eviction ----

bool PrefixCache::make_room(std::span<const size_t> pages) {
    while (const std::optional<size_t> group = sequences_.short_group(pages)) {
        if (saved_.empty()) {
            return false;
        }
        evict(*group);
    }
    return true;
}

// Whole texts lose the last page of the one that was used least recently.
void PrefixCache::evict(size_t group) {
    if (!sequences_.keeps_whole_texts(group)) {
        drop(least_useful());
        return;
    }
    const size_t position = position_of(saved_.begin());
    Place &place = order_[position];
    const size_t last_page_start = (place.length - 1) / BP_PAGE_TOKENS * BP_PAGE_TOKENS;
    place.length = sequences_.truncate(place.entry->sequence, last_page_start);
    if (place.length == 0) {
        drop(position);
    }
}

// A checkpoint saves the tokens since the one before it in the same text. Dividing those by its age
// thins a conversation out towards its past, so that a prompt which departs from it anywhere finds
// a checkpoint near by. The newest go last, since the next turn is sure to need them.
size_t PrefixCache::least_useful() const {
    size_t least = 0;
    std::pair<bool, double> least_worth(true, INFINITY);
    std::vector<uint32_t> earlier = {0}; // the lengths of the checkpoints that begin this text
    for (size_t position = 0; position < order_.size(); ++position) {
        const auto &[entry, common, length] = order_[position];
        while (earlier.back() > common) {
            earlier.pop_back();
        }
        if (length == 0) {
            continue;
        }
        const uint32_t gap = length - std::min(length, earlier.back());
        const uint64_t age = starts_ - entry->last_use;
        const std::pair worth(age <= saved_.size() / 8 && gap >= min_shared_tokens,
                              (entry->branches ? branch_worth : 1) * gap /
                                  static_cast<double>(age + 1));
        if (worth < least_worth) {
            least_worth = worth;
            least = position;
        }
        earlier.push_back(length);
    }
    return least;
}

void PrefixCache::drop(size_t position) {
    const Entries::iterator entry = order_[position].entry;
    sequences_.truncate(entry->sequence, 0);
    erase(position);
    saved_.erase(entry);
}

} // namespace backplane
