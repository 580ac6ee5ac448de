#include "prefix_cache.hpp"

#include <algorithm>

namespace backplane {
namespace {

// Every new prompt is compared with all entries.
constexpr size_t max_entries = 256;

} // namespace

void PrefixKey::append(const Span &span) {
    if (!span.digest.empty()) {
        digests[tokens.size()] = span.digest;
        digests[tokens.size() + span.tokens.size()] = {};
    }
    tokens.insert(tokens.end(), span.tokens.begin(), span.tokens.end());
}

size_t common_length(const PrefixKey &a, const PrefixKey &b) {
    if (a.scope != b.scope || a.subgraph != b.subgraph) {
        return 0;
    }
    const auto same_tokens = std::ranges::mismatch(a.tokens, b.tokens).in1 - a.tokens.begin();
    const auto [in_a, in_b] = std::ranges::mismatch(a.digests, b.digests);
    return std::min({static_cast<size_t>(same_tokens),
                     in_a == a.digests.end() ? SIZE_MAX : in_a->first,
                     in_b == b.digests.end() ? SIZE_MAX : in_b->first});
}

// The prompt's last token is computed in any case, because its prediction is needed.
void PrefixMatch::consider(const Sequences &sequences, uint32_t candidate, const PrefixKey &key) {
    const size_t shared = std::min<size_t>(
        {common_length(prompt, key), sequences.length(candidate), prompt.tokens.size() - 1});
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

void PrefixCache::save(uint32_t sequence, PrefixKey key) {
    key.tokens.resize(sequences_.length(sequence));
    if (key.tokens.empty()) {
        return;
    }
    Entry saved{sequence, std::move(key)};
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
    if (entries_.size() > max_entries) {
        drop(entries_.begin());
    }
}

PrefixMatch PrefixCache::find(const PrefixKey &prompt) {
    PrefixMatch match{.prompt = prompt};
    for (const Entry &entry : entries_) {
        match.consider(sequences_, entry.sequence, entry.key);
    }
    if (match.length != 0) {
        entries_.splice(entries_.end(), entries_,
                        std::ranges::find(entries_, match.sequence, &Entry::sequence));
    }
    return match;
}

bool PrefixCache::evict_page() {
    if (entries_.empty()) {
        return false;
    }
    auto &[sequence, key] = entries_.front();
    const size_t last_page_start = (key.tokens.size() - 1) / BP_PAGE_TOKENS * BP_PAGE_TOKENS;
    key.tokens.resize(sequences_.truncate(sequence, last_page_start));
    if (key.tokens.empty()) {
        entries_.pop_front();
    }
    return true;
}

bool PrefixCache::covers(const Entry &longer, const Entry &shorter) const {
    const size_t length = shorter.key.tokens.size();
    return sequences_.can_rewind(longer.sequence, length) &&
           common_length(longer.key, shorter.key) == length;
}

void PrefixCache::drop(std::list<Entry>::iterator entry) {
    sequences_.truncate(entry->sequence, 0);
    entries_.erase(entry);
}

} // namespace backplane
