// -p and -f: the text that a command works on.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "command_line.hpp"

namespace backplane {

// Returns the message in a file or a pipe, without what an editor adds. Throws unless it is UTF-8.
std::string read_message_file(const std::filesystem::path &path);

// -e and --no-escape: whether a backslash in the text of an option begins an escape.
class EscapeFlags {
public:
    explicit EscapeFlags(CommandLine &line);
    EscapeFlags(const EscapeFlags &) = delete;
    EscapeFlags &operator=(const EscapeFlags &) = delete;

    // Reads \n, \r, \t, \', \", \\ and \xHH. Any other backslash stays.
    std::string apply(const std::string &text) const;

private:
    bool is_off_ = false;
};

// Returns all that standard input holds as the message of a chat, or nothing at a terminal.
std::string read_piped_message();

class PromptOptions {
public:
    explicit PromptOptions(CommandLine &line);
    PromptOptions(const PromptOptions &) = delete;
    PromptOptions &operator=(const PromptOptions &) = delete;

    bool is_given() const { return text_ || file_; }

    // Returns the text, or the file's bytes exactly. Throws unless just one of the two was given.
    std::string read() const;

    // Returns the text as the message of a chat, which must be UTF-8.
    std::string read_message() const;

    bool names_file() const { return file_.has_value(); }

    EscapeFlags escapes;

private:
    std::optional<std::string> text_;
    std::optional<std::filesystem::path> file_;
};

} // namespace backplane
