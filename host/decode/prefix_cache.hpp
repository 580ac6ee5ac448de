// Finds the sequences that begin as a prompt does, and keeps those that nobody is continuing.
#pragma once

#include <list>
#include <map>
#include <string>
#include <unordered_map>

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

// Returns the number of first tokens that have the same pages under both keys. The first `known`
// tokens are not compared again.
size_t common_length(const PrefixKey &a, const PrefixKey &b, size_t known = 0);

// Computing fewer tokens than this twice costs less than one more step.
constexpr size_t min_shared_tokens = 32;

// The first tokens of a sequence.
struct Prefix {
    uint32_t sequence = 0;
    size_t length = 0;
};

struct PrefixMatch {
    Prefix start;      // the longest from which a sequence can go on now
    size_t common = 0; // the longest that is shared, even if no sequence can rewind to it
    Prefix coming;     // a much longer one that a running sequence has yet to compute, if any

    // Whether the prompt leaves a text that went on through later requests. A template does that
    // when it drops the reasoning since the user's last turn, and will do it here next time.
    bool branches = false;
};

// Entries are sorted by their keys, so a search compares tokens with only a few of them.
class PrefixCache {
public:
    explicit PrefixCache(Sequences &sequences) : sequences_(sequences) {}
    ~PrefixCache();

    PrefixCache(const PrefixCache &) = delete;
    PrefixCache &operator=(const PrefixCache &) = delete;

    // Lets `find` see a sequence that the caller owns, and that holds or will hold this key.
    // `branches` is what `find` said of the key.
    void add_running(uint32_t sequence, const PrefixKey &key, bool branches);
    void remove_running(uint32_t sequence);
    bool is_running(uint32_t sequence) const { return running_.contains(sequence); }

    // Keeps a copy of the sequence as it is now, unless the host lacks the memory.
    void save(uint32_t sequence, const PrefixKey &key) noexcept;

    // Looks at no more than the first `max_length` tokens of the prompt.
    PrefixMatch find(const PrefixKey &prompt, size_t max_length);

    // Gives up what is least useful until so many pages of each group are free. Returns whether
    // they are.
    bool make_room(std::span<const size_t> pages);

private:
    struct Entry {
        uint32_t sequence;
        PrefixKey key;
        uint64_t last_use = 0; // a value of `starts_`
        uint32_t origin = 0;   // the running sequence that it was saved from
        bool branches = false; // as PrefixMatch has it, until a later prompt branches from here
    };
    using Entries = std::list<Entry>;

    // An entry's place in the order of the keys.
    struct Place {
        Entries::iterator entry;
        uint32_t common; // with the key before it
        uint32_t length; // of a saved sequence; 0 for a running one
    };

    // Where a key belongs in that order, and what it shares with its two neighbours.
    struct Gap {
        size_t position = 0;
        uint32_t common_before = 0;
        uint32_t common_after = 0;
    };

    Gap gap_for(const PrefixKey &key) const;
    size_t position_of(Entries::iterator entry) const;
    template <class Visit>
    void visit_nearest(const PrefixKey &key, Visit visit) const;
    void insert(Entries::iterator entry, uint32_t length);
    void erase(size_t position);
    void add_saved(uint32_t sequence, PrefixKey key);
    void touch(Entries::iterator entry);
    void evict(size_t group);
    void drop(size_t position);
    size_t least_useful() const;

    Sequences &sequences_;
    Entries saved_;                                           // the least recently used first
    Entries borrowed_;                                        // the running sequences
    std::unordered_map<uint32_t, Entries::iterator> running_; // by sequence
    std::vector<Place> order_;
    uint64_t starts_ = 0; // of running sequences, which is the clock that entries age by
    size_t peak_running_ = 0;
};

} // namespace backplane
