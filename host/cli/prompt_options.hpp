// -p and -f: the text that a command works on.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "command_line.hpp"

namespace backplane {

// Returns the message in a file or a pipe, without what an editor adds. Throws unless it is UTF-8.
std::string read_message_file(const std::filesystem::path &path);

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

private:
    std::optional<std::string> text_;
    std::optional<std::filesystem::path> file_;
};

} // namespace backplane
