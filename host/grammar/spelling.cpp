#include "spelling.hpp"

#include "utf8.hpp"

namespace backplane::grammar {
namespace {

constexpr std::pair<char, char> short_escapes[] = {{'"', '"'},  {'\\', '\\'}, {'/', '/'},
                                                   {'\b', 'b'}, {'\f', 'f'},  {'\n', 'n'},
                                                   {'\r', 'r'}, {'\t', 't'}};

} // namespace

// UTF-8 and \u both write a character as a row of digits, each of which holds some of its bits.
struct Spelling::Digit {
    int bits = 0;
    int zero = 0; // the byte for the value 0; in hexadecimal, what is added to the value
    bool is_hexadecimal = false;
    std::string_view prefix;
};

Regex Spelling::digit_bytes(const Digit &digit, int first, int last) {
    const auto range = [&](int offset, int low, int high) {
        low = std::max(low, first + digit.zero);
        high = std::min(high, last + digit.zero);
        return low > high ? nothing
                          : pool_.byte_range(static_cast<uint8_t>(offset + low),
                                             static_cast<uint8_t>(offset + high));
    };
    if (!digit.is_hexadecimal) {
        return range(0, 0, 255);
    }
    const Regex options[] = {range('0', 0, 9), range('A' - 10, 10, 15), range('a' - 10, 10, 15)};
    return pool_.choice(options);
}

// Spells those characters within `limits` that `places` can add to `base`.
Regex Spelling::digits(const IntervalSet &characters, Interval limits, uint32_t base,
                       std::span<const Digit> places) {
    budget_.spend(1);
    int bits = 0;
    for (const Digit &place : places) {
        bits += place.bits;
    }
    const Interval block = {base, base + (1U << bits) - 1};
    const Interval wanted = {std::max(block.first, limits.first),
                             std::min(block.last, limits.last)};
    if (wanted.first > wanted.last || !characters.overlaps(wanted)) {
        return nothing;
    }
    if (places.empty()) {
        return empty_text;
    }
    const Digit &digit = places[0];
    const int count = 1 << digit.bits;
    const auto rest_after = [&](int value) {
        return digits(characters, limits, base + (value << (bits - digit.bits)), places.subspan(1));
    };
    const bool is_whole = wanted == block && characters.covers(block);
    std::vector<Regex> options;
    Regex rest = rest_after(0);
    for (int first = 0, value = is_whole ? count : 1; value <= count; ++value) {
        const Regex next = value < count ? rest_after(value) : nothing;
        if (next != rest) {
            if (rest != nothing) {
                options.push_back(pool_.concat(digit_bytes(digit, first, value - 1), rest));
            }
            first = value;
            rest = next;
        }
    }
    return pool_.concat(pool_.bytes(digit.prefix), pool_.choice(options));
}

void Spelling::add_escapes(const IntervalSet &characters, std::vector<Regex> &options) {
    static constexpr Digit hex = {4, 0, true};
    static constexpr Digit single[] = {{4, 0, true, "\\u"}, hex, hex, hex};
    for (const auto &[meaning, letter] : short_escapes) {
        if (characters.contains(static_cast<uint8_t>(meaning))) {
            options.push_back(pool_.bytes(std::string{'\\', letter}));
        }
    }
    for (const Interval limits : {Interval{0, 0x1f}, {0x7f, 0xd7ff}, {0xe000, 0xffff}}) {
        options.push_back(digits(characters, limits, 0, single));
    }
    // Each half of a surrogate pair begins with the digit D, which holds no bit.
    static constexpr Digit mark = {0, 13, true, "\\u"};
    static constexpr Digit pair[] = {mark, {2, 8, true}, hex, hex, mark, {2, 12, true}, hex, hex};
    options.push_back(digits(characters, {0x10000, last_code_point}, 0x10000, pair));
}

Regex Spelling::one_of(const IntervalSet &characters) {
    budget_.spend(characters.intervals().size());
    if (const auto known = known_.find(characters); known != known_.end()) {
        return known->second;
    }
    std::vector<Regex> options;
    const std::vector<Interval> as_bytes =
        form_ == Form::plain ? std::vector<Interval>{{0, 0x7f}}
                             : std::vector<Interval>{{' ', '!'}, {'#', '['}, {']', 0x7f}};
    for (const Interval interval : characters.intervals()) {
        for (const Interval limits : as_bytes) {
            if (interval.first <= limits.last && interval.last >= limits.first) {
                options.push_back(
                    pool_.byte_range(static_cast<uint8_t>(std::max(interval.first, limits.first)),
                                     static_cast<uint8_t>(std::min(interval.last, limits.last))));
            }
        }
    }
    static constexpr Digit more = {6, 0x80};
    static constexpr Digit two[] = {{5, 0xc0}, more};
    static constexpr Digit three[] = {{4, 0xe0}, more, more};
    static constexpr Digit four[] = {{3, 0xf0}, more, more, more};
    options.push_back(digits(characters, {0x80, 0x7ff}, 0, two));
    options.push_back(digits(characters, {0x800, 0xd7ff}, 0, three));
    options.push_back(digits(characters, {0xe000, 0xffff}, 0, three));
    options.push_back(digits(characters, {0x10000, last_code_point}, 0, four));
    if (form_ == Form::escaped) {
        add_escapes(characters, options);
    }
    return known_[characters] = pool_.choice(options);
}

Regex Spelling::character(uint32_t code_point) {
    if (code_point >= known_ascii_.size()) {
        return one_of({{code_point, code_point}});
    }
    if (known_ascii_[code_point] == nothing) {
        known_ascii_[code_point] = one_of({{code_point, code_point}});
    }
    return known_ascii_[code_point];
}

Regex Spelling::literal(std::string_view text) {
    std::vector<Regex> parts;
    parts.reserve(text.size());
    while (!text.empty()) {
        const Character next = first_character(text);
        parts.push_back(character(static_cast<uint32_t>(next.code_point)));
        text.remove_prefix(next.length);
    }
    return pool_.sequence(parts);
}

Regex Spelling::any_character() {
    if (any_character_ == nothing) {
        any_character_ = one_of({{0, last_code_point}});
    }
    return any_character_;
}

std::string Spelling::spell(std::string_view text) const {
    std::string spelled;
    for (const char byte : text) {
        if (form_ == Form::escaped && (byte == '"' || byte == '\\')) {
            spelled += {'\\', byte};
        } else if (form_ == Form::escaped && static_cast<uint8_t>(byte) < ' ') {
            spelled += fmt::format("\\u{:04x}", int{byte});
        } else {
            spelled += byte;
        }
    }
    return spelled;
}

} // namespace backplane::grammar
