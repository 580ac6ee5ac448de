// The tools that one request lets a model call, with its format of calls fitted to its vocabulary.
#pragma once

#include <stdexcept>

#include "tokenizer.hpp"
#include "tool_parameters.hpp"

namespace backplane {

constexpr size_t max_tools = 1024;

// The fault lies with the tools of a request, and not with its messages.
struct ToolError : std::invalid_argument {
    using std::invalid_argument::invalid_argument;
};

// Where the vocabulary has a token for a tag of the format, only that token is the tag. The same
// characters in other tokens are text. So a reply is read as "marked" text, in which such a token
// is the byte `mark`, which UTF-8 never uses, followed by its name.
class ToolSet {
public:
    static constexpr char mark = '\xff';

    using Steps = std::vector<Step>; // whose words are marked text

    struct Entry {
        Tool tool;
        ToolParameters parameters;
    };

    // Throws std::invalid_argument, which names the tool, for one that the format cannot call.
    ToolSet(const ToolFormat &given_format, const ChatOptions &options, const Tokenizer &tokenizer);

    // Returns null unless the model may call a tool of this name.
    const Entry *find(std::string_view name) const;

    // Returns the token that a word stands for, if it is a single tag of the vocabulary.
    std::optional<int32_t> token_of(std::string_view word) const;

    // Returns the token that begins the calls wherever it comes, if the format has one.
    std::optional<int32_t> trigger() const;

    // Returns the marked text of a token, which is `text` unless it is a tag of the format.
    std::string marked(int32_t token, std::string text) const;

    // Returns marked text as it prints.
    std::string unmarked(std::string_view text) const;

    const ToolFormat &format;
    ToolChoice choice;
    bool allows_parallel_calls;
    std::vector<Entry> entries; // is empty if the choice is `none`

    Steps opening;
    std::vector<Steps> calls;
    Steps separator;
    Steps closing;
    Steps member;
    std::string quote;

private:
    struct Tag {
        int32_t token;
        std::string word;
        std::string piece;
    };

    Steps fit(std::string_view pattern, const Tokenizer &tokenizer);

    std::vector<Tag> tags_;
};

// Returns the error with the name of the tool that caused it.
ToolError tool_error(const Tool &tool, std::string_view cause);

// Throws a ToolError unless the names of the tools and the choice among them can be used.
void check_tools(const ChatOptions &options);

} // namespace backplane
