// Sets of numbers, as expressions for their decimal spellings.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "spelling.hpp"

namespace backplane::grammar {

// A set has all the spellings of its numbers that have no exponent, such as 2, 2.0 and 2.00. So
// intersection and difference are exact. Arguments are the texts of JSON numbers.
class JsonNumbers {
public:
    explicit JsonNumbers(Spelling &plain);

    Regex all() const { return all_; }
    Regex integers() const { return integers_; }
    Regex equal_to(std::string_view number);
    Regex at_least(std::string_view number, bool is_exclusive);
    Regex at_most(std::string_view number, bool is_exclusive);

    // Returns nothing unless the number is positive and has at most 9 significant digits.
    std::optional<Regex> multiples_of(std::string_view number);

    Regex intersect(Regex a, Regex b);

    // Returns the spellings that an answer may use. Their digits are limited, an integer has no
    // point, and an exponent is allowed where it cannot lead out of the set.
    Regex written(Regex numbers);

private:
    struct Decimal;

    Regex fixed(std::string_view source);
    Regex magnitudes_above(const Decimal &bound, bool is_inclusive);
    Regex above(const Decimal &bound, bool is_inclusive);

    Spelling &plain_;
    RegexPool &pool_;
    Regex digit_;
    Regex fraction_; // which is optional
    Regex positive_;
    Regex all_;
    Regex integers_;
    std::map<Regex, Regex> written_;
};

} // namespace backplane::grammar
