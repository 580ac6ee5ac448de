// Sequences that nobody is continuing, kept for prompts that begin as they do.
#pragma once

#include <list>
#include <string>

#include "sequences.hpp"

namespace backplane {

size_t common_length(std::span<const int32_t> a, std::span<const int32_t> b);

// The best start for a prompt, among the sequences that were tried.
struct PrefixMatch {
    // `tokens` begins with those that the sequence holds.
    void consider(const Sequences &sequences, uint32_t candidate, std::span<const int32_t> tokens);

    std::span<const int32_t> prompt;
    uint32_t sequence = 0;
    size_t length = 0; // from which `sequence` can go on
    size_t common = 0; // the most that any has in common with the prompt, usable or not
};

class PrefixCache {
public:
    explicit PrefixCache(Sequences &sequences) : sequences_(sequences) {}
    ~PrefixCache();

    PrefixCache(const PrefixCache &) = delete;
    PrefixCache &operator=(const PrefixCache &) = delete;

    // Keeps a copy of the sequence as it is now. `tokens` begins with those that it holds.
    void save(uint32_t sequence, const std::string &scope, std::span<const int32_t> tokens);

    // Looks only at the sequences that were saved under `scope`.
    PrefixMatch find(const std::string &scope, std::span<const int32_t> prompt);

    // Cuts a page off what was used longest ago. False if nothing is left.
    bool shrink();

private:
    struct Entry {
        uint32_t sequence;
        std::string scope;
        std::vector<int32_t> tokens;
    };

    bool covers(const Entry &longer, const Entry &shorter) const;
    void drop(std::list<Entry>::iterator entry);

    Sequences &sequences_;
    std::list<Entry> entries_; // the last to be used comes last
};

} // namespace backplane
