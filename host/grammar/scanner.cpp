#include "scanner.hpp"

#include <algorithm>
#include <charconv>

#include "file_error.hpp"
#include "spelling.hpp"
#include "utf8.hpp"

namespace backplane::grammar {

Scanner::Scanner(std::string_view text, std::string name) : text_(text), name_(std::move(name)) {
    while (!is_at_end()) {
        const Character next = first_character(rest());
        if (!next.is_valid()) {
            fail("this is not UTF-8; save the text as UTF-8");
        }
        position_ += next.length;
    }
    position_ = 0;
}

bool Scanner::take(std::string_view wanted) {
    const bool is_next = rest().starts_with(wanted);
    position_ += is_next ? wanted.size() : 0;
    return is_next;
}

void Scanner::expect(std::string_view wanted) {
    if (!take(wanted)) {
        fail(fmt::format("'{}' is missing", wanted));
    }
}

uint32_t Scanner::take_character() {
    if (is_at_end()) {
        fail("it ends too soon; close every quote and bracket");
    }
    const Character next = first_character(rest());
    position_ += next.length;
    return static_cast<uint32_t>(next.code_point);
}

std::string_view Scanner::take_while(bool (*is_wanted)(char)) {
    const size_t start = position_;
    while (!is_at_end() && is_wanted(peek())) {
        ++position_;
    }
    return text_.substr(start, position_ - start);
}

void Scanner::skip_line() {
    position_ = std::min(text_.find('\n', position_), text_.size());
}

std::optional<uint32_t> Scanner::take_number() {
    const std::string_view digits = take_while(is_digit);
    if (digits.empty()) {
        return std::nullopt;
    }
    int32_t number = 0;
    if (std::from_chars(digits.data(), digits.data() + digits.size(), number).ec != std::errc()) {
        fail(fmt::format("{} is above the limit of {}", printable(digits), INT32_MAX));
    }
    return number;
}

std::optional<Counts> Scanner::take_quantifier() {
    if (take("?")) {
        return Counts{0, 1};
    }
    if (take("*")) {
        return Counts{0, unbounded};
    }
    if (take("+")) {
        return Counts{1, unbounded};
    }
    const size_t start = position_;
    if (take("{")) {
        const auto take_bound = [&] {
            take_while(is_blank);
            const auto bound = take_number();
            take_while(is_blank);
            return bound;
        };
        const auto min = take_bound();
        const auto max = take(",") ? take_bound() : min;
        if ((min || max) && take("}")) {
            if (min.value_or(0) > max.value_or(unbounded)) {
                fail("the first count of this repetition is above the second; swap them");
            }
            return Counts{min.value_or(0), max.value_or(unbounded)};
        }
    }
    position_ = start;
    return std::nullopt;
}

uint32_t Scanner::take_hexadecimal(size_t digits) {
    const bool has_braces = take("{");
    const std::string_view text = rest().substr(0, has_braces ? 8 : digits);
    uint32_t value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, 16);
    const auto length = static_cast<size_t>(end - text.data());
    if (error != std::errc() || (!has_braces && length != digits) || value > last_code_point) {
        fail(fmt::format("this escape needs {} hexadecimal digits of a character", digits));
    }
    position_ += length;
    if (has_braces) {
        expect("}");
    }
    return value;
}

uint32_t Scanner::take_escape() {
    const uint32_t letter = take_character();
    switch (letter) {
    case '0':
        return 0;
    case 'b':
        return '\b';
    case 'f':
        return '\f';
    case 'n':
        return '\n';
    case 'r':
        return '\r';
    case 't':
        return '\t';
    case 'v':
        return '\v';
    case 'x':
        return take_hexadecimal(2);
    case 'U':
        return take_hexadecimal(8);
    case 'u': {
        const uint32_t high = take_hexadecimal(4);
        const size_t after_high = position_;
        if (high >> 10 == 0xd800 >> 10 && take("\\u")) {
            if (const uint32_t low = take_hexadecimal(4); low >> 10 == 0xdc00 >> 10) {
                return 0x10000 + ((high & 0x3ff) << 10 | (low & 0x3ff));
            }
        }
        position_ = after_high;
        return high;
    }
    default:
        if (const auto c = static_cast<char>(letter);
            letter < 128 && (is_letter(c) || is_digit(c))) {
            fail(fmt::format("the escape \\{} is not supported; write the text without it", c));
        }
        return letter;
    }
}

std::string Scanner::take_string() {
    expect("\"");
    std::string text;
    while (!take("\"")) {
        const uint32_t code_point = take("\\") ? take_escape() : take_character();
        if (!utf8proc_codepoint_valid(static_cast<int32_t>(code_point))) {
            fail("half of a surrogate pair is no character; write both halves");
        }
        append_character(static_cast<int32_t>(code_point), text);
    }
    return text;
}

void Scanner::fail(std::string_view problem) const {
    const std::string_view before = text_.substr(0, position_);
    const size_t column = position_ - (before.rfind('\n') + 1) + 1;
    const std::string line = text_.find('\n') == std::string_view::npos
                                 ? ""
                                 : fmt::format("line {}, ", std::ranges::count(before, '\n') + 1);
    throw std::invalid_argument(fmt::format("{}, {}column {}: {}", name_, line, column, problem));
}

} // namespace backplane::grammar
