#include "character_map.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include <fmt/core.h>

#include "text_steps.hpp"
#include "utf8.hpp"

namespace backplane {
namespace {

// A unit of the double array has a label in its lowest 8 bits, then a bit for "a key ends here",
// and then the offset to its children. The highest bit marks the unit that holds a key's value.
constexpr uint32_t value_bit = 1U << 31;
constexpr uint32_t key_end_bit = 1U << 8;

uint32_t offset_to_children(uint32_t unit) {
    return unit >> 10 << ((unit & 1U << 9) != 0 ? 8 : 0);
}

// Returns the length of the first grapheme cluster, which is what a reader takes for a character.
size_t grapheme_length(std::string_view text) {
    if (is_ascii(text[0]) && text[0] != '\r' && (text.size() == 1 || is_ascii(text[1]))) {
        return 1;
    }
    Character last = first_character(text);
    size_t length = last.length;
    for (utf8proc_int32_t state = 0; last.is_valid() && length < text.size();) {
        const Character next = first_character(text.substr(length));
        if (!next.is_valid() ||
            utf8proc_grapheme_break_stateful(last.code_point, next.code_point, &state)) {
            break;
        }
        length += next.length;
        last = next;
    }
    return length;
}

} // namespace

// The key holds the length of the trie in bytes, the trie, and the replacements.
CharacterMap::CharacterMap(const Metadata &metadata) {
    const Value *value = metadata.find_value(character_map_key);
    if (!value || value->size() == 0) {
        return;
    }
    const std::vector<std::byte> &bytes = value->numbers;
    uint32_t trie_bytes = 0;
    if (bytes.size() >= sizeof trie_bytes) {
        std::memcpy(&trie_bytes, bytes.data(), sizeof trie_bytes);
    }
    if (trie_bytes == 0 || trie_bytes % sizeof(uint32_t) != 0 ||
        trie_bytes > bytes.size() - sizeof trie_bytes) {
        throw std::runtime_error(fmt::format(
            "the model's {} is damaged; download or convert it again", character_map_key));
    }
    const std::string_view rest(reinterpret_cast<const char *>(bytes.data()) + sizeof trie_bytes,
                                bytes.size() - sizeof trie_bytes);
    units_.resize(trie_bytes / sizeof(uint32_t));
    std::memcpy(units_.data(), rest.data(), trie_bytes);
    replacements_ = rest.substr(trie_bytes);
}

// Looks for the shortest key with which the text begins.
std::optional<std::string_view> CharacterMap::replacement_of(std::string_view text) const {
    const auto unit_at = [&](uint32_t at) { return at < units_.size() ? units_[at] : value_bit; };
    uint32_t at = offset_to_children(unit_at(0));
    for (const char letter : text) {
        const auto byte = static_cast<uint8_t>(letter);
        at ^= byte;
        const uint32_t unit = unit_at(at);
        if (byte == 0 || (unit & (value_bit | 0xff)) != byte) {
            break;
        }
        at ^= offset_to_children(unit);
        if ((unit & key_end_bit) != 0) {
            const size_t start = std::min<size_t>(unit_at(at) & ~value_bit, replacements_.size());
            return replacements_.c_str() + start;
        }
    }
    return std::nullopt;
}

// The library tokenizers, with which the models were tuned, replaces a short cluster as a whole,
// and a longer one character by character.
std::string CharacterMap::apply(std::string_view text, size_t max_bytes) const {
    constexpr size_t longest_whole_cluster = 5;
    std::string result;
    while (!text.empty() && result.size() <= max_bytes) {
        std::string_view cluster = text.substr(0, grapheme_length(text));
        text.remove_prefix(cluster.size());
        if (const auto whole =
                cluster.size() <= longest_whole_cluster ? replacement_of(cluster) : std::nullopt) {
            result += *whole;
            continue;
        }
        while (!cluster.empty() && result.size() <= max_bytes) {
            const std::string_view character = cluster.substr(0, first_character(cluster).length);
            result += replacement_of(character).value_or(character);
            cluster.remove_prefix(character.size());
        }
    }
    return result;
}

} // namespace backplane
