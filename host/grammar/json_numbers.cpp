#include "json_numbers.hpp"

#include <charconv>
#include <cmath>

#include "file_error.hpp"
#include "regex_parser.hpp"
#include "scanner.hpp"

namespace backplane::grammar {

struct JsonNumbers::Decimal {
    explicit Decimal(std::string_view text) {
        constexpr int max_digits = 400; // beyond any double
        Scanner in(text, "the number " + printable(text));
        is_negative = in.take("-");
        whole = in.take_while(is_digit);
        // The JSON library writes the point as the locale has it.
        in.take_while([](char c) { return !is_digit(c) && !is_letter(c); });
        fraction = in.take_while(is_digit);
        in.take_while(is_letter);
        const bool moves_left = in.take("-");
        in.take("+");
        const size_t shift = in.take_number().value_or(0);
        if (std::max({shift, whole.size(), fraction.size()}) > max_digits) {
            in.fail(fmt::format("it has more than the limit of {} digits", max_digits));
        }
        const std::string zeros(shift, '0');
        const std::string digits = zeros + whole + fraction + zeros;
        const size_t point = whole.size() + (moves_left ? 0 : 2 * shift);
        whole = digits.substr(0, point);
        fraction = digits.substr(point);
        whole.erase(0, std::min(whole.find_first_not_of('0'), whole.size() - 1));
        fraction.erase(fraction.find_last_not_of('0') + 1);
        is_negative &= !is_zero();
    }

    bool is_zero() const { return whole == "0" && fraction.empty(); }

    // A reader rounds to a double, which could turn a number just beyond a bound into the bound. So
    // this returns the next double in a direction, unless that is next to zero.
    std::optional<Decimal> next_double(double direction) const {
        const std::string text = fmt::format("{}{}.{}0", is_negative ? "-" : "", whole, fraction);
        double value = 0;
        std::from_chars(text.data(), text.data() + text.size(), value);
        const double next = std::nextafter(value, direction);
        const bool has_fractions = std::abs(value) < 0x1p52;
        return std::isnormal(next) && has_fractions
                   ? std::optional(Decimal(fmt::format("{}", next)))
                   : std::nullopt;
    }

    bool is_negative = false;
    std::string whole;    // with no leading zeros, but never empty
    std::string fraction; // with no trailing zeros
};

JsonNumbers::JsonNumbers(Spelling &plain)
    : plain_(plain), pool_(plain.pool()), digit_(pool_.byte_range('0', '9')),
      fraction_(fixed(R"((\.\d+)?)")), positive_(fixed(R"([1-9]\d*(\.\d+)?|0\.0*[1-9]\d*)")),
      all_(pool_.either(fixed(R"((0|[1-9]\d*)(\.\d+)?)"), pool_.concat(fixed("-"), positive_))),
      integers_(fixed(R"((0|-?[1-9]\d*)(\.0+)?)")) {}

Regex JsonNumbers::fixed(std::string_view source) {
    return parse_regex(source, plain_);
}

Regex JsonNumbers::equal_to(std::string_view number) {
    const Decimal value(number);
    const Regex zero = pool_.bytes("0");
    const Regex end =
        value.fraction.empty()
            ? pool_.repeat(pool_.concat(pool_.bytes("."), pool_.repeat(zero, 1)), 0, 1)
            : pool_.concat(pool_.bytes("." + value.fraction), pool_.repeat(zero, 0));
    return pool_.concat(pool_.bytes((value.is_negative ? "-" : "") + value.whole), end);
}

// A larger number has more digits before the point, or is larger at the first digit that differs.
Regex JsonNumbers::magnitudes_above(const Decimal &bound, bool is_inclusive) {
    const Regex any_digits = pool_.repeat(digit_, 0);
    const auto from_digit = [&](char digit, Regex if_same, Regex if_larger) {
        const auto byte = static_cast<uint8_t>(digit);
        return pool_.either(pool_.concat(pool_.byte_range(byte, byte), if_same),
                            pool_.concat(pool_.byte_range(byte + 1, '9'), if_larger));
    };
    Regex rest = is_inclusive ? any_digits : fixed(R"(0*[1-9]\d*)");
    for (size_t index = bound.fraction.size(); index-- > 0;) {
        rest = from_digit(bound.fraction[index], rest, any_digits);
    }
    rest =
        is_inclusive && bound.fraction.empty() ? fraction_ : pool_.concat(pool_.bytes("."), rest);
    const auto length = static_cast<uint32_t>(bound.whole.size());
    for (uint32_t after = 0; after < length; ++after) {
        rest = from_digit(bound.whole[length - 1 - after], rest,
                          pool_.concat(pool_.repeat(digit_, after, after), fraction_));
    }
    return pool_.either(rest, pool_.sequence({pool_.byte_range('1', '9'),
                                              pool_.repeat(digit_, length), fraction_}));
}

Regex JsonNumbers::above(const Decimal &bound, bool is_inclusive) {
    if (!bound.is_negative) {
        return magnitudes_above(bound, is_inclusive);
    }
    return pool_.minus(all_,
                       pool_.concat(pool_.bytes("-"), magnitudes_above(bound, !is_inclusive)));
}

Regex JsonNumbers::at_least(std::string_view number, bool is_exclusive) {
    const Decimal bound(number);
    const auto next = is_exclusive ? bound.next_double(INFINITY) : std::nullopt;
    return next ? above(*next, true) : above(bound, !is_exclusive);
}

Regex JsonNumbers::at_most(std::string_view number, bool is_exclusive) {
    const Decimal bound(number);
    const auto next = is_exclusive ? bound.next_double(-INFINITY) : std::nullopt;
    return pool_.minus(all_, next ? above(*next, false) : above(bound, is_exclusive));
}

std::optional<Regex> JsonNumbers::multiples_of(std::string_view number) {
    const Decimal value(number);
    const std::string digits = value.whole + value.fraction;
    uint32_t divisor = 0;
    std::from_chars(digits.data(), digits.data() + digits.size(), divisor);
    if (value.is_negative || divisor == 0 || divisor >= 1'000'000'000) {
        return std::nullopt;
    }
    return pool_.both(all_,
                      pool_.multiple_of(divisor, static_cast<uint32_t>(value.fraction.size())));
}

Regex JsonNumbers::intersect(Regex a, Regex b) {
    return a == all_ ? b : b == all_ ? a : pool_.both(a, b);
}

Regex JsonNumbers::written(Regex numbers) {
    const auto [known, is_new] = written_.try_emplace(numbers);
    if (!is_new || numbers == nothing) {
        return known->second;
    }
    const auto includes = [&](Regex set, Regex part) { return pool_.minus(part, set) == nothing; };
    const Regex integer = fixed(R"(0|-?[1-9]\d{0,39})");
    const Regex decimal = fixed(R"(-?(0|[1-9]\d{0,39})(\.\d{1,40})?)");
    if (numbers == all_) {
        // No exponent leads beyond the range of a double.
        return known->second = pool_.concat(decimal, fixed(R"(([eE](\+?\d\d?|-\d{1,3}))?)"));
    }
    if (numbers == integers_ || includes(integers_, numbers)) {
        return known->second = numbers == integers_ ? integer : pool_.both(numbers, integer);
    }
    const Regex small = includes(numbers, fixed(R"(0\.0+[1-9]\d*)"))
                            ? fixed(R"([1-9](\.\d{1,40})?[eE]-(0?[2-9]|[1-9]\d))")
                            : nothing;
    return known->second = pool_.either(pool_.both(numbers, decimal), small);
}

} // namespace backplane::grammar
