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

    // Returns the template that takes the place of the model's, if one was given.
    std::optional<std::string> read_source() const;
    bool names_template() const { return source_ || !file_.empty(); }

    ChatOptions options;
    std::optional<size_t> reasoning_budget;
    bool splits_reasoning = true;

private:
    std::optional<std::string> source_;
    std::filesystem::path file_;
};

} // namespace backplane
