#include "token_table.hpp"

namespace backplane::grammar {
namespace {

std::vector<std::string> text_pieces(const Tokenizer &tokenizer,
                                     std::span<const int32_t> end_tokens, size_t size) {
    std::vector<std::string> pieces(size);
    for (int32_t id = 0; static_cast<size_t>(id) < std::min(size, tokenizer.size()); ++id) {
        if (!tokenizer.is_marker(id) && std::ranges::count(end_tokens, id) == 0 &&
            !std::ranges::binary_search(tokenizer.suppressed(), id)) {
            pieces[id] = tokenizer.piece(id);
        }
    }
    return pieces;
}

} // namespace

TokenTable::TokenTable(const Tokenizer &tokenizer, std::span<const int32_t> end_tokens, size_t size)
    : tokenizer_(tokenizer), end_tokens_(end_tokens.begin(), end_tokens.end()),
      pieces_(text_pieces(tokenizer, end_tokens, size)), trie_(pieces_) {
    std::erase_if(end_tokens_, [&](int32_t id) { return static_cast<size_t>(id) >= size; });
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
