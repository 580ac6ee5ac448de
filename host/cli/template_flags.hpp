// Which chat template to use, and what to ask of it.
#pragma once

#include <filesystem>

#include "chat_template.hpp"
#include "command_line.hpp"

namespace backplane {

class TemplateFlags {
public:
    explicit TemplateFlags(CommandLine &line);
    TemplateFlags(const TemplateFlags &) = delete;
    TemplateFlags &operator=(const TemplateFlags &) = delete;

    // Returns the text of --chat-template-file, if that was given.
    std::optional<std::string> read_file() const;
    bool names_file() const { return !file_.empty(); }

    ChatOptions options;

private:
    std::filesystem::path file_;
};

} // namespace backplane
