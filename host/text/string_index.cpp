#include "string_index.hpp"

#include <bit>
#include <functional>

namespace backplane {

StringIndex::StringIndex(StringList strings)
    : strings_(std::move(strings)), slots_(std::bit_ceil(2 * strings_.size() + 1), vacant) {
    for (size_t position = 0; position < strings_.size(); ++position) {
        slots_[slot_of(strings_[position])] = static_cast<int32_t>(position);
    }
}

std::optional<int32_t> StringIndex::find(std::string_view text) const {
    const int32_t position = slots_[slot_of(text)];
    return position == vacant ? std::nullopt : std::optional(position);
}

size_t StringIndex::slot_of(std::string_view text) const {
    const size_t mask = slots_.size() - 1;
    size_t slot = std::hash<std::string_view>()(text) & mask;
    while (slots_[slot] != vacant && strings_[static_cast<size_t>(slots_[slot])] != text) {
        slot = (slot + 1) & mask;
    }
    return slot;
}

} // namespace backplane
