// How each family of models writes the call of a tool. The parser, the grammar and the recognition
// of a template all follow from these descriptions.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace backplane {

// Its texts are patterns: what a template writes, with $name, $id, $arguments, $key and $value in
// place of the parts that vary. A model may leave out the white space of a pattern, and may add
// some beside JSON's punctuation. Only the white space beside $value must be exact.
struct ToolFormat {
    enum class Place {
        anywhere, // the first word of the opening may follow any text
        start,    // the same, but a reply that begins with a call needs no opening
        header,   // the header of a message names the tool, as in gpt-oss
    };
    enum class Notation {
        json,
        quoted,   // JSON with bare keys, and with unescaped strings between two of `quote`
        members,  // `member` for each argument, where a string is bare and any other value is JSON
        keywords, // Python's, in parentheses: (key="text", other=True)
    };

    std::string_view name;
    Place place = Place::anywhere;
    std::string_view opening;            // comes before the first call
    std::vector<std::string_view> calls; // the ways to write one, of which the first is the usual
    std::string_view separator;          // is empty if a reply holds only one call
    std::string_view closing;            // comes after the last call

    Notation notation = Notation::json;
    std::string_view quote;
    std::string_view member;

    // A template that writes no calls has this format if its source contains all of these.
    std::vector<std::string_view> signs;

    // For a template that lists no tools either, this joins the system's message. It has the tools
    // in place of $tools.
    std::string_view listing;

    // The model knows a call by the id "functions.NAME:N", where N counts the calls of the chat.
    // Templates write whatever id they are given, so this format is told by its signs alone.
    bool numbers_calls = false;
};

std::span<const ToolFormat> tool_formats();

// The white space that a model may write wherever a pattern allows some.
constexpr std::string_view gap_characters = " \t\r\n";
constexpr size_t max_gap_bytes = 16;

// One part of a pattern.
struct Step {
    enum class Kind { word, name, id, arguments, key, value };

    Kind kind = Kind::word;
    std::string text;         // of a word
    std::string space;        // the white space that the pattern has before this step
    bool follows_gap = false; // whether any may stand there
};

// Each tag, such as <tool_call>, is a word by itself.
std::vector<Step> steps_of(std::string_view pattern);

// Returns whether the byte may be part of a tool's name or a call's id.
bool is_name_byte(char byte);

} // namespace backplane
