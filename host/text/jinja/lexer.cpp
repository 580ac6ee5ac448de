#include "lexer.hpp"

#include <algorithm>
#include <charconv>
#include <optional>

#include "error.hpp"
#include "file_error.hpp"
#include "saved_text.hpp"
#include "text.hpp"
#include "token_spelling.hpp"
#include "utf8.hpp"

namespace backplane::jinja {
namespace {

constexpr std::string_view digits = "0123456789";
constexpr std::string_view name_characters =
    "0123456789_abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
constexpr size_t longest_name = 256; // so that looking one up is a single step

bool starts_with_any(std::string_view text, std::string_view characters) {
    return !text.empty() && characters.find(text.front()) != Text::npos;
}

class Lexer {
public:
    explicit Lexer(std::string_view source) : source_(clean_saved_text(source)), rest_(source_) {}

    std::vector<Token> run() {
        try {
            while (!rest_.empty()) {
                read_text(next_tag(0));
                read_tag();
            }
        } catch (const Error &error) {
            throw error.at(line_);
        }
        emit(Token::Type::end, "");
        return std::move(tokens_);
    }

private:
    void emit(Token::Type type, std::string_view text) {
        tokens_.push_back({type, std::string(text), line_});
    }

    std::string_view take(size_t length) {
        const std::string_view taken = rest_.substr(0, length);
        rest_.remove_prefix(taken.size());
        line_ += static_cast<uint32_t>(std::ranges::count(taken, '\n'));
        return taken;
    }

    bool skip(std::string_view text) {
        return rest_.starts_with(text) && !take(text.size()).empty();
    }
    void skip_spaces() { take(rest_.size() - strip(rest_, Side::left).size()); }
    size_t run_end(std::string_view characters, size_t start) const {
        return std::min(rest_.find_first_not_of(characters, start), rest_.size());
    }

    size_t next_tag(size_t start) const {
        while ((start = rest_.find('{', start)) != Text::npos &&
               !starts_with_any(rest_.substr(start + 1), "{%#")) {
            ++start;
        }
        return std::min(start, rest_.size());
    }

    // The tag that follows decides how much white space the text keeps.
    void read_text(size_t length) {
        const bool starts_line =
            rest_.size() == source_.size() || source_[source_.size() - rest_.size() - 1] == '\n';
        std::string_view text = rest_.substr(0, length);
        const std::string_view tag = rest_.substr(length, 3);
        if (tag.ends_with('-')) {
            text = strip(text, Side::right);
        } else if (!tag.empty() && !tag.starts_with("{{") && !tag.ends_with('+')) {
            const size_t last_line = text.rfind('\n') + 1;
            if ((last_line > 0 || starts_line) &&
                strip(text.substr(last_line), Side::left).empty()) {
                text = text.substr(0, last_line);
            }
        }
        if (!text.empty()) {
            emit(Token::Type::text, text);
        }
        take(length);
    }

    // `closing` is one of }} %} #}
    bool skip_closing(const std::string &closing) {
        const bool is_block = closing != "}}";
        if (skip("-" + closing)) {
            skip_spaces();
            return true;
        }
        if (skip(closing)) {
            take(is_block && rest_.starts_with('\n') ? 1 : 0);
            return true;
        }
        return is_block && skip("+" + closing);
    }

    // Where the closing of a tag at `start` begins, if the tag is a block of just this word.
    std::optional<size_t> match_block(size_t start, std::string_view word) const {
        std::string_view text = rest_.substr(start);
        if (!text.starts_with("{%")) {
            return std::nullopt;
        }
        text = strip(text.substr(starts_with_any(text.substr(2), "+-") ? 3 : 2), Side::left);
        if (!text.starts_with(word)) {
            return std::nullopt;
        }
        text = strip(text.substr(word.size()), Side::left);
        const bool closes = text.substr(starts_with_any(text, "+-") ? 1 : 0).starts_with("%}");
        return closes ? std::optional(rest_.size() - text.size()) : std::nullopt;
    }

    void read_tag() {
        if (const auto closing = match_block(0, "raw")) {
            take(*closing);
            read_raw();
            return;
        }
        const std::string_view opening = take(2);
        take(starts_with_any(rest_, "+-") ? 1 : 0);
        if (opening == "{#") {
            skip_comment();
        } else if (!opening.empty()) {
            emit(Token::Type::word, opening);
            read_code(opening == "{{" ? "}}" : "%}");
        }
    }

    void read_raw() {
        if (!skip("%}")) { // after which a newline stays
            skip_closing("%}");
        }
        size_t end = next_tag(0);
        for (; !match_block(end, "endraw"); end = next_tag(end + 1)) {
            if (end == rest_.size()) {
                throw Error("the raw block has no end");
            }
        }
        read_text(end);
        take(*match_block(0, "endraw"));
        skip_closing("%}");
    }

    void skip_comment() {
        const size_t end = rest_.find("#}");
        if (end == Text::npos) {
            throw Error("the comment has no end");
        }
        take(end > 0 && starts_with_any(rest_.substr(end - 1), "+-") ? end - 1 : end);
        skip_closing("#}");
    }

    void read_code(const std::string &closing) {
        int open_braces = 0; // among which }} closes two dicts
        for (skip_spaces(); !rest_.empty(); skip_spaces()) {
            const uint32_t line = line_;
            if (open_braces <= 0 && skip_closing(closing)) {
                tokens_.push_back({Token::Type::word, closing, line});
                return;
            }
            open_braces += int{rest_.front() == '{'} - int{rest_.front() == '}'};
            if (starts_with_any(rest_, "'\"")) {
                tokens_.push_back({Token::Type::string, read_string(), line});
            } else if (starts_with_any(rest_, digits)) {
                emit(Token::Type::number, replace_all(take(number_length()), "_", ""));
            } else {
                emit(Token::Type::word, take(word_length()));
            }
        }
    }

    size_t number_length() const {
        const auto extended = [&](size_t end, size_t next) {
            const bool has_digit =
                next < rest_.size() && starts_with_any(rest_.substr(next), digits);
            return has_digit ? run_end("0123456789_", next) : end;
        };
        size_t end = extended(0, 0);
        if (tokens_.back().type == Token::Type::word && tokens_.back().text == ".") {
            return end; // list.0.1 holds no fraction
        }
        if (starts_with_any(rest_.substr(end), ".")) {
            end = extended(end, end + 1);
        }
        if (starts_with_any(rest_.substr(end), "eE")) {
            end = extended(end, end + (starts_with_any(rest_.substr(end + 1), "+-") ? 2 : 1));
        }
        return end;
    }

    size_t word_length() const {
        if (const size_t length = run_end(name_characters, 0); length > longest_name) {
            throw Error("the name exceeds the limit of {} characters", longest_name);
        } else if (length > 0) {
            return length;
        }
        for (const std::string_view sign : {"==", "!=", "<=", ">=", "//", "**"}) {
            if (rest_.starts_with(sign)) {
                return sign.size();
            }
        }
        if (!starts_with_any(rest_, "+-*/%~<>=()[]{},.:|")) {
            throw Error("unexpected {}",
                        quoted_excerpt(rest_.substr(0, first_character(rest_).length)));
        }
        return 1;
    }

    std::string read_string() {
        const char quote = take(1).front();
        size_t end = 0;
        while (end < rest_.size() && rest_[end] != quote) {
            end += rest_[end] == '\\' ? 2 : 1;
        }
        if (end >= rest_.size()) {
            throw Error("the string has no end");
        }
        std::string result;
        while (!skip({&quote, 1})) {
            result += skip("\\") ? read_escape() : take(1);
        }
        return result;
    }

    std::string read_escape() {
        constexpr std::string_view letters = "abfnrtv\\'\"";
        constexpr std::string_view meanings = "\a\b\f\n\r\t\v\\'\"";
        if (starts_with_any(rest_, letters)) {
            return {meanings[letters.find(take(1))]};
        }
        if (starts_with_any(rest_, "01234567")) {
            return read_code_point(
                std::min<size_t>(rest_.substr(0, 3).find_first_not_of("01234567"), 3), 8);
        }
        if (starts_with_any(rest_, "xuU")) {
            return read_code_point(size_t{2} << std::string_view("xuU").find(take(1)), 16);
        }
        return skip("\n") ? "" : "\\";
    }

    std::string read_code_point(size_t length, int base) {
        const std::string_view number = take(length);
        const char *end = number.data() + number.size();
        uint32_t code_point = 0;
        if (number.size() < length ||
            std::from_chars(number.data(), end, code_point, base).ptr != end ||
            !utf8proc_codepoint_valid(static_cast<int32_t>(code_point))) {
            throw Error("{} is not the number of a character", quoted_excerpt(number));
        }
        return encode_character(static_cast<int32_t>(code_point));
    }

    std::string source_;
    std::string_view rest_;
    uint32_t line_ = 1;
    std::vector<Token> tokens_;
};

} // namespace

std::vector<Token> lex(std::string_view source) {
    return Lexer(source).run();
}

bool is_name(std::string_view word) {
    return starts_with_any(word, name_characters);
}

} // namespace backplane::jinja
