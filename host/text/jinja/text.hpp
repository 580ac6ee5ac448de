// A string that remembers which of its bytes were quoted from a message, however it is cut or
// joined.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace backplane::jinja {

class Text {
public:
    static constexpr size_t npos = std::string::npos;

    Text() = default;
    explicit Text(std::string_view bytes, bool is_quoted = false) { append(bytes, is_quoted); }

    std::string_view bytes() const { return bytes_; }
    size_t size() const { return bytes_.size(); }
    bool empty() const { return bytes_.empty(); }
    bool has_quoted_bytes(size_t start, size_t length) const;

    Text &append(std::string_view bytes, bool is_quoted = false);
    Text &append(const Text &other, size_t start = 0, size_t end = npos);
    Text part(size_t start, size_t end = npos) const;

    // Where each character starts, and then the size. A stray byte counts as a character.
    std::vector<size_t> character_offsets() const;

    // A copy in which each character for which `change` returns something is replaced by that.
    using Change = std::function<std::optional<std::string>(int32_t code_point)>;
    Text changed(const Change &change) const;

private:
    struct Range {
        size_t start;
        size_t end;
    };

    std::vector<Range>::const_iterator first_range_ending_after(size_t position) const;
    void mark(Range range);

    std::string bytes_;
    std::vector<Range> quoted_; // in order, and apart
};

// The rest follows Python's str.

enum class Side { left, right, both };

bool is_space(int32_t code_point);
std::string encode_character(int32_t code_point);
size_t find(std::string_view text, std::string_view part, size_t start = 0);

// Removes white space, unless other characters are given.
std::string_view strip(std::string_view text, Side side,
                       std::optional<std::string_view> characters = {});
Text strip(const Text &text, Side side, std::optional<std::string_view> characters = {});

// A negative `limit` is none.
std::vector<Text> split(const Text &text, std::string_view separator, int64_t limit = -1);
std::vector<Text> split_at_spaces(const Text &text, int64_t limit);
std::vector<Text> split_lines(const Text &text);
Text join(const std::vector<Text> &parts, const Text &separator);

Text upper(const Text &text);
Text lower(const Text &text);
// In upper case: the first character, and each that follows one for which `ends_word` holds.
Text capitalize(const Text &text, const std::function<bool(int32_t code_point)> &ends_word);

} // namespace backplane::jinja
