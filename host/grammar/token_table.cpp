#include "token_table.hpp"

namespace backplane::grammar {

TokenTable::TokenTable(const Tokenizer &tokenizer, std::span<const int32_t> end_tokens, size_t size)
    : tokenizer_(tokenizer), end_tokens_(end_tokens.begin(), end_tokens.end()), size_(size) {
    std::erase_if(end_tokens_, [&](int32_t id) { return static_cast<size_t>(id) >= size; });
}

std::vector<std::string> TokenTable::text_pieces() const {
    std::vector<std::string> pieces(size_);
    for (int32_t id = 0; static_cast<size_t>(id) < std::min(size_, tokenizer_.size()); ++id) {
        if (!tokenizer_.is_marker(id) && std::ranges::count(end_tokens_, id) == 0 &&
            !std::ranges::binary_search(tokenizer_.suppressed(), id)) {
            pieces[id] = tokenizer_.piece(id);
        }
    }
    return pieces;
}

std::optional<uint32_t> TokenTable::find(std::string_view name) const {
    for (const int32_t id : tokenizer_.encode(name, {.add_bos = false, .parse_special = true})) {
        if (tokenizer_.spelling(id) == name && static_cast<size_t>(id) < size()) {
            return id;
        }
    }
    return std::nullopt;
}

IntervalSet TokenTable::all_but(const IntervalSet &tokens) const {
    std::vector<Interval> left_out = tokens.intervals();
    for (const int32_t id : end_tokens_) {
        left_out.push_back({static_cast<uint32_t>(id), static_cast<uint32_t>(id)});
    }
    const auto last = static_cast<uint32_t>(size() - 1);
    if (tokenizer_.size() <= last) {
        left_out.push_back({static_cast<uint32_t>(tokenizer_.size()), last});
    }
    return IntervalSet(std::move(left_out)).complement(last);
}

} // namespace backplane::grammar
