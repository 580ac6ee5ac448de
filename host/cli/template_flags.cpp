#include "template_flags.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "file.hpp"
#include "jinja/budget.hpp"
#include "json_output.hpp"
#include "named_templates.hpp"

namespace backplane {
namespace {

std::string template_source(const std::string &text) {
    if (text.find("{{") != std::string::npos || text.find("{%") != std::string::npos) {
        return text;
    }
    if (std::optional<std::string> source = named_template(text)) {
        return *std::move(source);
    }
    throw UsageError(
        fmt::format("'{}' is not one of {}; leave it out for the model's own template, "
                    "or use --chat-template-file FILE",
                    text, fmt::join(template_names(), ", ")));
}

void read_template_variables(const std::string &text, ChatOptions &options) {
    const Json object = Json::parse(text, nullptr, false);
    if (!object.is_object()) {
        throw UsageError(R"(it takes a JSON object, such as '{"enable_thinking": false}')");
    }
    for (const auto &[name, value] : object.get_ref<const Json::object_t &>()) {
        if (value.is_boolean()) {
            options.variables[name] = value.get<bool>();
        } else if (value.is_number_integer()) {
            options.variables[name] = value.get<int64_t>();
        } else if (value.is_number()) {
            options.variables[name] = value.get<double>();
        } else if (value.is_string()) {
            options.variables[name] = value.get<std::string>();
        } else if (!value.is_null()) {
            throw UsageError(fmt::format("'{}' must be a string, a number or a boolean", name));
        }
    }
}

} // namespace

TemplateFlags::TemplateFlags(CommandLine &line) {
    line.add({"--chat-template", "NAME",
              "A template to use instead of the model's: a name such as chatml, or Jinja itself",
              [this](const std::string &text) { source_ = template_source(text); }});
    line.option("--chat-template-file", "FILE", file_, "A file that holds such a template");
    line.add({"--chat-template-kwargs", "JSON", "An object with variables for the template",
              [this](const std::string &text) { read_template_variables(text, options); }});
    line.add({"--reasoning-budget", "N", "The most tokens of reasoning (default: -1, no limit)",
              [this](const std::string &text) {
                  const auto count = CommandLine::parse_value<int64_t>(text);
                  reasoning_budget = count < 0 ? std::nullopt : std::optional<size_t>(count);
                  if (count == 0) {
                      options.variables["enable_thinking"] = false;
                  }
              }});
    line.add(
        {"--reasoning-format", "FORMAT",
         "`none` leaves reasoning in the answer (default: `auto` or `deepseek`, apart from it)",
         [this](const std::string &text) {
             if (text != "none" && text != "auto" && text != "deepseek") {
                 throw UsageError("reasoning is either apart from the answer or in it; use "
                                  "deepseek or none");
             }
             splits_reasoning = text != "none";
         }});
    line.add({"-rea,--reasoning", "on|off|auto",
              "Whether the model thinks first, if its template offers the choice (default: auto)",
              [this](const std::string &text) {
                  if (const std::optional<bool> thinks = CommandLine::parse_switch(text)) {
                      options.variables["enable_thinking"] = *thinks;
                  } else if (text != "auto") {
                      throw UsageError("'" + text + "' is not on, off or auto");
                  }
              }});
    line.add({"--reasoning-effort", "LEVEL",
              "How long it thinks, if its template offers the choice: low, medium or high",
              [this](const std::string &text) { options.variables["reasoning_effort"] = text; }});
}

std::optional<std::string> TemplateFlags::read_source() const {
    if (file_.empty()) {
        return source_;
    }
    const InputFile file(file_);
    // One byte beyond the limit is enough for the template to be refused.
    return file.read_text(0, std::min<uint64_t>(file.size(), jinja::max_source_bytes + 1));
}

} // namespace backplane
