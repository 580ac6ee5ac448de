// A list of strings that can also be searched, for 8 to 16 more bytes a string.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "string_list.hpp"

namespace backplane {

class StringIndex {
public:
    explicit StringIndex(StringList strings);

    size_t size() const { return strings_.size(); }
    std::string_view operator[](size_t position) const { return strings_[position]; }

    // Of equal strings, finds the last.
    std::optional<int32_t> find(std::string_view text) const;

private:
    static constexpr int32_t vacant = -1;

    size_t slot_of(std::string_view text) const;

    StringList strings_;
    std::vector<int32_t> slots_; // a hash table of positions, with linear probing
};

} // namespace backplane
