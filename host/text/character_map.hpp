// SentencePiece's normalizer: a table of replacements, which is mostly Unicode's NFKC.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "metadata.hpp"

namespace backplane {

class CharacterMap {
public:
    // An empty map changes nothing, and neither does that of a model without one.
    CharacterMap() = default;
    explicit CharacterMap(const Metadata &metadata);

    // Bytes that are not valid UTF-8 stay as they are. It stops once the result exceeds the limit.
    std::string apply(std::string_view text, size_t max_bytes) const;

private:
    std::optional<std::string_view> replacement_of(std::string_view text) const;

    std::vector<uint32_t> units_; // a trie, in the double array of the library darts-clone
    std::string replacements_;    // each ends with a zero
};

} // namespace backplane
