#include "special_tokens.hpp"

#include "families.hpp"
#include "markers.hpp"
#include "text_steps.hpp"
#include "utf8.hpp"

namespace backplane {
namespace {

bool may_be_special(const Vocabulary &vocabulary, int32_t id) {
    const TokenType type = vocabulary.type(id);
    return type == TokenType::user_defined || type == TokenType::control ||
           type == TokenType::unknown || (type == TokenType::normal && is_tag(vocabulary.text(id)));
}

bool is_space(Character character) {
    const int32_t point = character.code_point;
    if (!character.is_valid()) {
        return false;
    }
    const utf8proc_category_t category = utf8proc_category(point);
    return (point >= '\t' && point <= '\r') || point == 0x85 || category == UTF8PROC_CATEGORY_ZS ||
           category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

std::set<int32_t> ids_in(const Metadata &metadata, std::string_view key) {
    const auto ids = metadata.find_array<int32_t>(key).value_or(std::vector<int32_t>());
    return {ids.begin(), ids.end()};
}

} // namespace

SpecialTokens::SpecialTokens(const Metadata &metadata, const Vocabulary &vocabulary)
    : vocabulary_(vocabulary), strip_left_(ids_in(metadata, strip_left_key)),
      strip_right_(ids_in(metadata, strip_right_key)) {
    const bool swallow_spaces = markers_swallow_spaces(metadata);
    for (int32_t id = 0; id < vocabulary.size(); ++id) {
        const std::string_view text = vocabulary.text(id);
        if (!may_be_special(vocabulary, id) || text.empty()) {
            continue;
        }
        lengths_by_first_byte_[static_cast<uint8_t>(text.front())].insert(text.size());
        if (text.size() > 1) {
            starts_a_token_.set(byte_pair_at(text, 1));
        }
        if (swallow_spaces && text != "<unk>" && text != "<s>" && text != "<|endoftext|>") {
            strip_right_.insert(id);
        }
    }
}

std::optional<SpecialTokens::Match> SpecialTokens::find_first(std::string_view text, size_t from,
                                                              const Filter &counts) const {
    for (size_t start = from; start < text.size(); ++start) {
        const bool may_be_long =
            start + 1 < text.size() && starts_a_token_[byte_pair_at(text, start + 1)];
        const size_t longest = may_be_long ? text.size() - start : 1;
        const auto &lengths = lengths_by_first_byte_[static_cast<uint8_t>(text[start])];
        for (auto length = lengths.lower_bound(longest); length != lengths.end(); ++length) {
            const auto id = vocabulary_.find(text.substr(start, *length));
            if (id && may_be_special(vocabulary_, *id) && counts({start, start + *length, *id})) {
                return with_spaces({start, start + *length, *id}, text, from);
            }
        }
    }
    return std::nullopt;
}

SpecialTokens::Match SpecialTokens::with_spaces(Match match, std::string_view text,
                                                size_t from) const {
    if (strip_left_.contains(match.id)) {
        const std::string_view before = text.substr(0, match.start);
        match.start = from;
        for (size_t position = from; position < before.size();) {
            const Character character = first_character(before.substr(position));
            position += character.length;
            match.start = is_space(character) ? match.start : position;
        }
    }
    while (strip_right_.contains(match.id) && match.end < text.size()) {
        const Character character = first_character(text.substr(match.end));
        if (!is_space(character)) {
            break;
        }
        match.end += character.length;
    }
    return match;
}

} // namespace backplane
