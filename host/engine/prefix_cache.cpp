#include "prefix_cache.hpp"

#include <algorithm>

namespace backplane {
namespace {

// Every new prompt is compared with all of them.
constexpr size_t most_entries = 256;

} // namespace

size_t common_length(std::span<const int32_t> a, std::span<const int32_t> b) {
    return static_cast<size_t>(std::ranges::mismatch(a, b).in1 - a.begin());
}

void PrefixMatch::consider(const Sequences &sequences, uint32_t candidate,
                           std::span<const int32_t> tokens) {
    const size_t shared = common_length(prompt, tokens.first(sequences.length(candidate)));
    common = std::max(common, shared);
    if (shared > length && sequences.can_rewind(candidate, shared)) {
        sequence = candidate;
        length = shared;
    }
}

PrefixCache::~PrefixCache() {
    while (!entries_.empty()) {
        drop(entries_.begin());
    }
}

void PrefixCache::save(uint32_t sequence, const std::string &scope,
                       std::span<const int32_t> tokens) {
    const auto held = tokens.first(sequences_.length(sequence));
    if (held.empty()) {
        return;
    }
    Entry saved{sequence, scope, {held.begin(), held.end()}};
    for (auto next = entries_.begin(); next != entries_.end();) {
        const auto entry = next++;
        if (covers(*entry, saved)) {
            entries_.splice(entries_.end(), entries_, entry);
            return;
        }
        if (covers(saved, *entry)) {
            drop(entry);
        }
    }
    saved.sequence = sequences_.copy(sequence);
    entries_.push_back(std::move(saved));
    if (entries_.size() > most_entries) {
        drop(entries_.begin());
    }
}

PrefixMatch PrefixCache::find(const std::string &scope, std::span<const int32_t> prompt) {
    PrefixMatch match{.prompt = prompt};
    for (const Entry &entry : entries_) {
        if (entry.scope == scope) {
            match.consider(sequences_, entry.sequence, entry.tokens);
        }
    }
    if (match.length != 0) {
        entries_.splice(entries_.end(), entries_,
                        std::ranges::find(entries_, match.sequence, &Entry::sequence));
    }
    return match;
}

bool PrefixCache::shrink() {
    if (entries_.empty()) {
        return false;
    }
    auto &[sequence, scope, tokens] = entries_.front();
    const size_t last_page_start = (tokens.size() - 1) / BP_PAGE_TOKENS * BP_PAGE_TOKENS;
    tokens.resize(sequences_.truncate(sequence, last_page_start));
    if (tokens.empty()) {
        entries_.pop_front();
    }
    return true;
}

bool PrefixCache::covers(const Entry &longer, const Entry &shorter) const {
    return longer.scope == shorter.scope &&
           sequences_.can_rewind(longer.sequence, shorter.tokens.size()) &&
           common_length(longer.tokens, shorter.tokens) == shorter.tokens.size();
}

void PrefixCache::drop(std::list<Entry>::iterator entry) {
    sequences_.truncate(entry->sequence, 0);
    entries_.erase(entry);
}

} // namespace backplane
