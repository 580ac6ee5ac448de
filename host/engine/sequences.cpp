#include "sequences.hpp"

#include <fmt/core.h>

#include "placement.hpp"

namespace backplane {

void Sequences::require_room(uint32_t sequence, size_t token_count) const {
    if (const size_t total = length(sequence) + token_count; total > context_) {
        throw std::length_error(
            fmt::format("{} tokens do not fit the context of {}; raise -c", total, context_));
    }
}

void Sequences::resize(uint32_t sequence, size_t length) {
    Sequence &resized = sequences_.at(sequence);
    resized.length = static_cast<uint32_t>(length);
    while (resized.pages.size() < pages_for(resized.length)) {
        resized.pages.push_back(take_page());
    }
    while (resized.pages.size() > pages_for(resized.length)) {
        returned_pages_.push(resized.pages.back());
        resized.pages.pop_back();
    }
}

uint32_t Sequences::take_page() {
    if (returned_pages_.empty()) {
        return pages_dealt_++;
    }
    const uint32_t page = returned_pages_.top();
    returned_pages_.pop();
    return page;
}

} // namespace backplane
