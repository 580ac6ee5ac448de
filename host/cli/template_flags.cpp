#include "template_flags.hpp"

#include <algorithm>

#include "file.hpp"
#include "jinja/budget.hpp"

namespace backplane {

TemplateFlags::TemplateFlags(CommandLine &line) {
    line.option("--chat-template-file", "FILE", file_,
                "A Jinja template to use instead of the model's");
    line.add({"-rea,--reasoning", "on|off|auto",
              "Whether the model thinks first, if its template offers the choice (default: auto)",
              [this](const std::string &text) {
                  if (text == "auto") {
                      options.variables.erase("enable_thinking");
                  } else if (text == "on" || text == "off") {
                      options.variables["enable_thinking"] = text == "on";
                  } else {
                      throw UsageError("'" + text + "' is not on, off or auto");
                  }
              }});
    line.add({"--reasoning-effort", "LEVEL",
              "How long it thinks, if its template offers the choice: low, medium or high",
              [this](const std::string &text) { options.variables["reasoning_effort"] = text; }});
}

std::optional<std::string> TemplateFlags::read_file() const {
    if (file_.empty()) {
        return std::nullopt;
    }
    const InputFile file(file_);
    // One byte beyond the limit is enough for the template to be refused.
    return file.read_text(0, std::min<uint64_t>(file.size(), jinja::max_source_bytes + 1));
}

} // namespace backplane
