// -p and -f: the text that a command works on.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "command_line.hpp"

namespace backplane {

// The bytes of a file or a pipe.
std::string read_all(const std::filesystem::path &path);

class PromptOptions {
public:
    explicit PromptOptions(CommandLine &line);
    PromptOptions(const PromptOptions &) = delete;
    PromptOptions &operator=(const PromptOptions &) = delete;

    bool is_given() const { return text_ || file_; }

    // The text, or the file's bytes exactly. Throws unless just one of the two was given.
    std::string read() const;

    // The same, without what an editor adds to a file.
    std::string read_as_typed() const;

private:
    std::optional<std::string> text_;
    std::optional<std::filesystem::path> file_;
};

} // namespace backplane
