#include "text.hpp"

#include <algorithm>
#include <utility>

#include "budget.hpp"
#include "error.hpp"
#include "utf8.hpp"

namespace backplane::jinja {
namespace {

std::optional<std::string> in_case(int32_t from, bool is_upper) {
    if (is_upper && from == U'ß') {
        return "SS";
    }
    const int32_t to = is_upper ? utf8proc_toupper(from) : utf8proc_tolower(from);
    return to == from ? std::nullopt : std::optional(encode_character(to));
}

// `text` is not empty.
Character last_character(std::string_view text) {
    constexpr size_t longest = 4;
    for (size_t length = 1; length <= std::min(longest, text.size()); ++length) {
        const Character character = first_character(text.substr(text.size() - length));
        if (character.is_valid() && character.length == length) {
            return character;
        }
    }
    return {-1, 1};
}

} // namespace

std::vector<Text::Range>::const_iterator Text::first_range_ending_after(size_t position) const {
    return std::ranges::upper_bound(quoted_, position, {}, &Range::end);
}

void Text::mark(Range range) {
    spend();
    if (!quoted_.empty() && quoted_.back().end == range.start) {
        quoted_.back().end = range.end;
    } else if (range.start < range.end) {
        quoted_.push_back(range);
    }
}

bool Text::has_quoted_bytes(size_t start, size_t length) const {
    const auto range = first_range_ending_after(start);
    return range != quoted_.end() && range->start < start + length;
}

Text &Text::append(std::string_view bytes, bool is_quoted) {
    if (size() + bytes.size() > max_text_bytes) {
        throw Error("the text exceeds the limit of {} MiB", max_text_bytes >> 20);
    }
    spend_on_bytes(bytes.size());
    if (is_quoted) {
        mark({size(), size() + bytes.size()});
    }
    bytes_.append(bytes);
    return *this;
}

Text &Text::append(const Text &other, size_t start, size_t end) {
    end = std::min(end, other.size());
    for (auto range = other.first_range_ending_after(start);
         range != other.quoted_.end() && range->start < end; ++range) {
        mark({size() + std::max(range->start, start) - start,
              size() + std::min(range->end, end) - start});
    }
    return append(other.bytes().substr(start, end - start));
}

Text Text::part(size_t start, size_t end) const {
    Text result;
    result.append(*this, start, end);
    return result;
}

std::vector<size_t> Text::character_offsets() const {
    spend_on_bytes(size() * sizeof(size_t));
    std::vector<size_t> offsets = {0};
    while (offsets.back() < size()) {
        offsets.push_back(offsets.back() + first_character(bytes().substr(offsets.back())).length);
    }
    return offsets;
}

Text Text::changed(const Change &change) const {
    Text result;
    size_t copied = 0;
    const std::vector<size_t> offsets = character_offsets();
    for (size_t index = 0; index + 1 < offsets.size(); ++index) {
        const size_t start = offsets[index];
        const Character character = first_character(bytes().substr(start));
        if (const auto replacement =
                character.is_valid() ? change(character.code_point) : std::nullopt) {
            result.append(*this, copied, start);
            result.append(*replacement, has_quoted_bytes(start, character.length));
            copied = offsets[index + 1];
        }
    }
    result.append(*this, copied);
    return result;
}

bool is_space(int32_t code_point) {
    const utf8proc_property_t &property = *utf8proc_get_property(code_point);
    return property.category == UTF8PROC_CATEGORY_ZS ||
           property.bidi_class == UTF8PROC_BIDI_CLASS_WS ||
           property.bidi_class == UTF8PROC_BIDI_CLASS_B ||
           property.bidi_class == UTF8PROC_BIDI_CLASS_S;
}

std::string encode_character(int32_t code_point) {
    uint8_t bytes[4];
    return {bytes, bytes + utf8proc_encode_char(code_point, bytes)};
}

size_t find(std::string_view text, std::string_view part, size_t start) {
    // Each false start is paid for, since a search can take the product of the two lengths.
    for (; start + part.size() <= text.size(); ++start) {
        const size_t candidate = text.find(part.substr(0, 1), start);
        spend_on_bytes(std::min(candidate, text.size()) - start + part.size());
        if (candidate == Text::npos || text.substr(candidate).starts_with(part)) {
            return candidate;
        }
        start = candidate;
    }
    return Text::npos;
}

std::string_view strip(std::string_view text, Side side,
                       std::optional<std::string_view> characters) {
    const auto goes = [&](Character character, size_t start) {
        spend();
        return characters ? find(*characters, text.substr(start, character.length)) != Text::npos
                          : is_space(character.code_point);
    };
    while (side != Side::right && !text.empty() && goes(first_character(text), 0)) {
        text.remove_prefix(first_character(text).length);
    }
    while (side != Side::left && !text.empty()) {
        const Character last = last_character(text);
        if (!goes(last, text.size() - last.length)) {
            break;
        }
        text.remove_suffix(last.length);
    }
    return text;
}

Text strip(const Text &text, Side side, std::optional<std::string_view> characters) {
    const std::string_view kept = strip(text.bytes(), side, characters);
    const auto start = static_cast<size_t>(kept.data() - text.bytes().data());
    return text.part(start, start + kept.size());
}

std::vector<Text> split(const Text &text, std::string_view separator, int64_t limit) {
    if (separator.empty()) {
        throw Error("the string to look for is empty");
    }
    std::vector<Text> parts;
    size_t start = 0;
    while (std::ssize(parts) != limit) {
        const size_t found = find(text.bytes(), separator, start);
        if (found == Text::npos) {
            break;
        }
        parts.push_back(text.part(start, found));
        start = found + separator.size();
    }
    parts.push_back(text.part(start));
    return parts;
}

std::vector<Text> split_at_spaces(const Text &text, int64_t limit) {
    std::vector<Text> words;
    std::string_view rest = text.bytes();
    while (!(rest = strip(rest, Side::left)).empty()) {
        const size_t start = text.size() - rest.size();
        const bool is_last = std::ssize(words) == limit;
        while (!rest.empty() && (is_last || !is_space(first_character(rest).code_point))) {
            spend();
            rest.remove_prefix(first_character(rest).length);
        }
        words.push_back(text.part(start, text.size() - rest.size()));
    }
    return words;
}

std::vector<Text> split_lines(const Text &text) {
    constexpr std::u32string_view breaks = U"\n\v\f\r\x1c\x1d\x1e\x85\u2028\u2029";
    std::vector<Text> lines;
    size_t start = 0;
    for (const size_t offset : text.character_offsets()) {
        const std::string_view rest = text.bytes().substr(offset);
        if (offset < start || start == text.size()) {
            continue;
        }
        if (rest.empty()) {
            lines.push_back(text.part(start));
        } else if (const Character next = first_character(rest);
                   breaks.find(static_cast<char32_t>(next.code_point)) != Text::npos) {
            lines.push_back(text.part(start, offset));
            start = offset + (rest.starts_with("\r\n") ? 2 : next.length);
        }
    }
    return lines;
}

Text join(const std::vector<Text> &parts, const Text &separator) {
    Text result;
    for (const Text &part : parts) {
        if (&part != parts.data()) {
            result.append(separator);
        }
        result.append(part);
    }
    return result;
}

Text upper(const Text &text) {
    return text.changed([](int32_t code_point) { return in_case(code_point, true); });
}

Text lower(const Text &text) {
    return text.changed([](int32_t code_point) { return in_case(code_point, false); });
}

Text capitalize(const Text &text, const std::function<bool(int32_t)> &ends_word) {
    bool starts_word = true;
    return text.changed([&](int32_t code_point) {
        return in_case(code_point, std::exchange(starts_word, ends_word(code_point)));
    });
}

} // namespace backplane::jinja
