// What is known of tokens by their spelling, since files often give them the wrong type and seldom
// list all that end a text.
//
// A marker is a token that gives a prompt its structure: a turn, a channel, reasoning or a tool's
// call. Every control token is one, but files also have markers of the other types.
#pragma once

#include <span>
#include <string_view>

namespace backplane {

struct KnownToken {
    std::string_view text;
    bool is_control = true; // whatever type the file gives it
    bool ends_text = true;
};

std::span<const KnownToken> known_tokens();

// A known token that does not end a text in a vocabulary that also has the token `beside`.
struct FalseEnding {
    enum class Kind {
        message_end, // even if the file declares it as an ending
        html_tag,    // unless the file declares it as the EOS
        untyped_tag, // unless the file declares it, or makes it a control token
    };

    std::string_view text;
    std::string_view beside;
    Kind kind;
};

std::span<const FalseEnding> false_endings();

constexpr size_t max_tag_bytes = 128;

// Whether the text has a marker's form, <name> or [NAME].
bool is_tag(std::string_view text);

// Gemma has a token for each of these. They belong to a text, as words do.
bool is_html_tag(std::string_view text);

// Whether the text is a tag that is known to be a marker, by its bars or by a word in its name.
bool is_marker_name(std::string_view text);

} // namespace backplane
