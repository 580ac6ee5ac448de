// The place in a text that a parser has reached, and the pieces of syntax that the parsers share.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "limits.hpp"

namespace backplane::grammar {

struct Counts {
    uint32_t min = 0;
    uint32_t max = unbounded;
};

class Scanner {
public:
    // `name` begins each message, as in "the grammar". Throws unless the text is UTF-8.
    Scanner(std::string_view text, std::string name);

    size_t position() const { return position_; }
    void go_to(size_t position) { position_ = position; }
    std::string_view rest() const { return text_.substr(position_); }
    bool is_at_end() const { return position_ == text_.size(); }

    // Returns 0 beyond the end.
    char peek(size_t ahead = 0) const {
        return position_ + ahead < text_.size() ? text_[position_ + ahead] : '\0';
    }

    bool take(std::string_view wanted);
    void expect(std::string_view wanted);
    uint32_t take_character();
    std::string_view take_while(bool (*is_wanted)(char));
    void skip_line(); // up to its line end
    std::optional<uint32_t> take_number();

    // Takes ?, *, +, {n}, {m,}, {,n} or {m,n}. A brace that begins none of them stays.
    std::optional<Counts> take_quantifier();

    // After a backslash, takes an escape that stands for one character, such as n, x41, u{1F600} or
    // any punctuation.
    uint32_t take_escape();

    // Takes a text in double quotes, and returns it without its escapes.
    std::string take_string();

    // Throws std::invalid_argument, which says where the problem is.
    [[noreturn]] void fail(std::string_view problem) const;

private:
    uint32_t take_hexadecimal(size_t digits);

    std::string_view text_;
    std::string name_;
    size_t position_ = 0;
};

inline bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

inline bool is_letter(char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

inline bool is_blank(char c) {
    return c == ' ' || c == '\t' || c == '\r';
}

} // namespace backplane::grammar
