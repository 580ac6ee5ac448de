#include "tool_format.hpp"

#include <algorithm>
#include <utility>

#include "markers.hpp"

namespace backplane {
namespace {

constexpr std::string_view json_call = R"({"name": "$name", "arguments": $arguments})";
constexpr std::string_view hermes_call =
    "\n{\"name\": \"$name\", \"arguments\": $arguments}\n</tool_call>";

std::vector<ToolFormat> describe_formats() {
    using enum ToolFormat::Place;
    using enum ToolFormat::Notation;
    return {
        {.name = "SmolLM3",
         .opening = "<tool_call>",
         .calls = {hermes_call},
         .separator = "\n<tool_call>",
         .signs = {"named SmolLM", "Reasoning Mode"},
         .listing = "### Tools\n\nThese functions can be called:\n<tools>\n$tools</tools>\n\n"
                    "Write each call in this form:\n<tool_call>\n"
                    "{\"name\": <function-name>, \"arguments\": <args-json-object>}\n</tool_call>"},
        {.name = "Qwen JSON", // also of Granite 4, Hermes, and SmolLM3 with its maker's template
         .opening = "<tool_call>",
         .calls = {hermes_call},
         .separator = "\n<tool_call>",
         .signs = {"<tool_call>", "arguments"}},
        {.name = "Qwen XML",
         .opening = "<tool_call>",
         .calls = {"\n<function=$name>$arguments\n</function>\n</tool_call>"},
         .separator = "\n<tool_call>",
         .notation = members,
         .member = "\n<parameter=$key>\n$value\n</parameter>"},
        {.name = "GLM-4",
         .place = start,
         .opening = "<|assistant|>",
         .calls = {"$name\n$arguments"},
         .separator = "<|assistant|>"},
        {.name = "GLM-4.5",
         .opening = "<tool_call>",
         .calls = {"$name$arguments\n</tool_call>"},
         .separator = "\n<tool_call>",
         .notation = members,
         .member = "\n<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>"},
        {.name = "Mistral Nemo",
         .opening = "[TOOL_CALLS][",
         .calls = {json_call, R"({"name": "$name", "arguments": $arguments, "id": "$id"})"},
         .separator = ", ",
         .closing = "]"},
        {.name = "Mistral",
         .opening = "[TOOL_CALLS]",
         .calls = {"$name[ARGS]$arguments", "$name[CALL_ID]$id[ARGS]$arguments"},
         .separator = "[TOOL_CALLS]"},
        {.name = "Gemma 4",
         .opening = "<|tool_call>",
         .calls = {"call:$name$arguments<tool_call|>"},
         .separator = "<|tool_call>",
         .notation = quoted,
         .quote = "<|\"|>"},
        {.name = "gpt-oss",
         .place = header,
         .opening = "<|start|>assistant",
         .calls =
             {" to=functions.$name<|channel|>commentary json<|message|>$arguments",
              " to=functions.$name<|channel|>commentary <|constrain|>json<|message|>$arguments",
              "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
              "<|channel|>commentary to=functions.$name<|message|>$arguments"}},
        {.name = "Granite 3",
         .opening = "<|tool_call|>[",
         .calls = {json_call},
         .separator = ", ",
         .closing = "]",
         .signs = {"<|start_of_role|>", "<|tool_call|>"}},
        {.name = "Phi-4",
         .opening = "<|tool_call|>[",
         .calls = {json_call},
         .separator = ", ",
         .closing = "]<|/tool_call|>",
         .signs = {"<|/tool|>"}},
        {.name = "LFM2",
         .opening = "<|tool_call_start|>[",
         .calls = {"$name$arguments"},
         .separator = ", ",
         .closing = "]<|tool_call_end|>",
         .notation = keywords,
         .signs = {"List of tools: "}},
        {.name = "OLMo 3",
         .opening = "<function_calls>",
         .calls = {"$name$arguments"},
         .separator = "\n",
         .closing = "</function_calls>",
         .notation = keywords},
        {.name = "Nemotron Nano 2",
         .opening = "<TOOLCALL>[",
         .calls = {json_call},
         .separator = ", ",
         .closing = "]</TOOLCALL>"},
        {.name = "MiniMax M2",
         .opening = "<minimax:tool_call>",
         .calls = {"\n<invoke name=\"$name\">$arguments\n</invoke>"},
         .separator = "\n",
         .closing = "\n</minimax:tool_call>",
         .notation = members,
         .member = "\n<parameter name=\"$key\">$value</parameter>"},
        {.name = "DeepSeek V3.1",
         .opening = "<｜tool▁calls▁begin｜>",
         .calls = {"<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>"},
         .separator = "\n",
         .closing = "<｜tool▁calls▁end｜>",
         .signs = {"<｜tool▁calls▁begin｜>"},
         .listing = "## Tools\n\nThese functions can be called:\n$tools\n"
                    "Write the calls in this form, with JSON for the arguments:\n"
                    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>name<｜tool▁sep｜>arguments"
                    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"},
        {.name = "DeepSeek V3",
         .opening = "<｜tool▁calls▁begin｜>",
         .calls = {"<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```"
                   "<｜tool▁call▁end｜>"},
         .separator = "\n",
         .closing = "<｜tool▁calls▁end｜>",
         .signs = {"<｜tool▁calls▁begin｜>", "```json"},
         .listing = "## Tools\n\nThese functions can be called:\n$tools\n"
                    "Write the calls in this form:\n"
                    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>name\n"
                    "```json\narguments\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"},
        {.name = "Kimi K2",
         .opening = "<|tool_calls_section_begin|>",
         .calls = {"<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>$arguments"
                   "<|tool_call_end|>"},
         .separator = "\n",
         .closing = "<|tool_calls_section_end|>",
         .signs = {"<|tool_call_argument_begin|>"},
         .numbers_calls = true},
        {.name = "Llama 3",
         .place = start,
         .calls =
             {R"({"name": "$name", "parameters": $arguments})",
              R"({"type": "function", "name": "$name", "parameters": $arguments})",
              R"(<|python_tag|>{"name": "$name", "parameters": $arguments})",
              R"(<|python_tag|>{"type": "function", "name": "$name", "parameters": $arguments})"}},
    };
}

bool is_punctuation(std::string_view word) {
    return word.size() == 1 && std::string_view("{}[],:").find(word) != std::string_view::npos;
}

// Returns the length of the tag that the text begins with, or 0.
size_t tag_length(std::string_view text) {
    const std::string_view tag = text.substr(0, text.find(text.front() == '<' ? '>' : ']') + 1);
    return is_tag(tag) && tag.find_first_of("$ \n") == std::string_view::npos ? tag.size() : 0;
}

Step take_step(std::string_view &pattern) {
    constexpr std::pair<std::string_view, Step::Kind> placeholders[] = {
        {"$name", Step::Kind::name},
        {"$id", Step::Kind::id},
        {"$key", Step::Kind::key},
        {"$arguments", Step::Kind::arguments},
        {"$value", Step::Kind::value}};
    for (const auto &[spelling, kind] : placeholders) {
        if (pattern.starts_with(spelling)) {
            pattern.remove_prefix(spelling.size());
            return {kind};
        }
    }
    size_t length = tag_length(pattern);
    if (length == 0) {
        length = is_punctuation(pattern.substr(0, 1)) ? 1 : pattern.find_first_of("$ \n<{}[],:", 1);
    }
    Step word{.text = std::string(pattern.substr(0, length))};
    pattern.remove_prefix(word.text.size());
    return word;
}

} // namespace

std::span<const ToolFormat> tool_formats() {
    static const std::vector<ToolFormat> formats = describe_formats();
    return formats;
}

std::vector<Step> steps_of(std::string_view pattern) {
    std::vector<Step> steps;
    while (true) {
        const size_t start = pattern.find_first_not_of(gap_characters);
        if (start == std::string_view::npos) {
            return steps;
        }
        const std::string space(pattern.substr(0, start));
        pattern.remove_prefix(start);
        Step step = take_step(pattern);
        if (step.kind == Step::Kind::value ||
            (!steps.empty() && steps.back().kind == Step::Kind::value)) {
            if (!space.empty()) {
                steps.push_back({.text = space});
            }
        } else {
            step.space = space;
            step.follows_gap = !space.empty() || is_punctuation(step.text) ||
                               (!steps.empty() && is_punctuation(steps.back().text));
        }
        steps.push_back(std::move(step));
    }
}

bool is_name_byte(char byte) {
    const auto code = static_cast<uint8_t>(byte);
    return code > ' ' && code != 0x7f && code < 0xf8 &&
           std::string_view(R"("\<>{}[](),)").find(byte) == std::string_view::npos;
}

} // namespace backplane
