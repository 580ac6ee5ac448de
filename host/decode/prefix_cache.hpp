// Keeps sequences that nobody is continuing, for later prompts that begin as they do.
#pragma once

#include <list>
#include <string>

#include "generation.hpp"
#include "sequences.hpp"

namespace backplane {

// Everything that decides what a sequence's pages hold, and who may use them.
struct PrefixKey {
    void append(const Span &span);

    std::string scope;
    uint32_t subgraph = 0;
    std::vector<int32_t> tokens; // may go on beyond those that the sequence holds

    // Each digest holds from its position up to the next one's. Text has an empty one.
    std::map<size_t, std::string> digests;
};

// Returns the number of first tokens that have the same pages under both keys.
size_t common_length(const PrefixKey &a, const PrefixKey &b);

// The best start for a prompt, among the sequences that were considered.
struct PrefixMatch {
    void consider(const Sequences &sequences, uint32_t candidate, const PrefixKey &key);

    const PrefixKey &prompt;
    uint32_t sequence = 0;
    size_t length = 0; // from which `sequence` can go on; never the whole prompt
    size_t common = 0; // the longest shared prefix, even if no sequence can rewind to it
};

class PrefixCache {
public:
    explicit PrefixCache(Sequences &sequences) : sequences_(sequences) {}
    ~PrefixCache();

    PrefixCache(const PrefixCache &) = delete;
    PrefixCache &operator=(const PrefixCache &) = delete;

    // Keeps a copy of the sequence as it is now.
    void save(uint32_t sequence, PrefixKey key);

    PrefixMatch find(const PrefixKey &prompt);

    // Evicts the last page of the least recently used entry. Returns false if there is none.
    bool evict_page();

private:
    struct Entry {
        uint32_t sequence;
        PrefixKey key; // with just the tokens that the sequence holds
    };

    bool covers(const Entry &longer, const Entry &shorter) const;
    void drop(std::list<Entry>::iterator entry);

    Sequences &sequences_;
    std::list<Entry> entries_; // the least recently used first
};

} // namespace backplane
