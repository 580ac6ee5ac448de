// Turns characters into expressions for the bytes that spell them.
#pragma once

#include <array>
#include <map>

#include "interval_set.hpp"
#include "regex.hpp"

namespace backplane::grammar {

constexpr uint32_t last_code_point = 0x10ffff;

// A character has the same spellings in every set, and none is the prefix of another. So the
// intersection or difference of two spelled expressions is that of the texts that they stand for.
class Spelling {
public:
    enum class Form {
        plain,   // UTF-8
        escaped, // as within a JSON string, but with no \u for printable ASCII
    };

    Spelling(RegexPool &pool, Budget &budget, Form form)
        : pool_(pool), budget_(budget), form_(form) {}

    RegexPool &pool() const { return pool_; }
    Budget &budget() const { return budget_; }
    Form form() const { return form_; }

    Regex one_of(const IntervalSet &characters);
    Regex character(uint32_t code_point);
    Regex literal(std::string_view text); // which is valid UTF-8
    Regex any_character();
    Regex any_text() { return pool_.repeat(any_character(), 0); }

    // Returns one of the spellings of a text.
    std::string spell(std::string_view text) const;

private:
    struct Digit;

    Regex digits(const IntervalSet &characters, Interval limits, uint32_t base,
                 std::span<const Digit> places);
    Regex digit_bytes(const Digit &digit, int first, int last);
    void add_escapes(const IntervalSet &characters, std::vector<Regex> &options);

    RegexPool &pool_;
    Budget &budget_;
    Form form_;
    std::map<IntervalSet, Regex> known_;
    std::array<Regex, 128> known_ascii_{};
    Regex any_character_ = nothing;
};

} // namespace backplane::grammar
