#include "tool_set.hpp"

#include <algorithm>
#include <set>

#include <fmt/core.h>

#include "partial_match.hpp"

namespace backplane {
namespace {

constexpr size_t max_tool_name_bytes = 256;

} // namespace

ToolSet::ToolSet(const ToolFormat &given_format, const ChatOptions &options,
                 const Tokenizer &tokenizer)
    : format(given_format), choice(options.tool_choice),
      allows_parallel_calls(options.allows_parallel_calls && !format.separator.empty()) {
    size_t split_bytes = 0;
    for (const Tool &tool : options.tools) {
        if (choice != ToolChoice::none &&
            (options.allowed_tools.empty() ||
             std::ranges::count(options.allowed_tools, tool.name) != 0)) {
            try {
                entries.push_back({tool, ToolParameters(tool, format, split_bytes)});
            } catch (const std::invalid_argument &error) {
                throw tool_error(tool, error.what());
            }
        }
    }
    opening = fit(format.opening, tokenizer);
    for (const std::string_view call : format.calls) {
        calls.push_back(fit(call, tokenizer));
        calls.back().front().follows_gap |=
            without_trailing_spaces(format.separator) != format.separator;
    }
    separator = fit(format.separator, tokenizer);
    closing = fit(format.closing, tokenizer);
    member = fit(format.member, tokenizer);
    for (const Step &step : fit(format.quote, tokenizer)) {
        quote += step.text;
    }
}

ToolSet::Steps ToolSet::fit(std::string_view pattern, const Tokenizer &tokenizer) {
    Steps steps = steps_of(pattern);
    for (Step &step : steps) {
        if (const auto token =
                step.text.size() > 1 ? tokenizer.find_marker(step.text) : std::nullopt) {
            step.text.insert(step.text.begin(), mark);
            if (!token_of(step.text)) {
                tags_.push_back({*token, step.text, tokenizer.piece(*token)});
            }
        }
    }
    return steps;
}

const ToolSet::Entry *ToolSet::find(std::string_view name) const {
    const auto found =
        std::ranges::find_if(entries, [&](const Entry &entry) { return entry.tool.name == name; });
    return found == entries.end() ? nullptr : &*found;
}

std::optional<int32_t> ToolSet::token_of(std::string_view word) const {
    const auto tag = std::ranges::find(tags_, word, &Tag::word);
    return tag == tags_.end() ? std::nullopt : std::optional(tag->token);
}

std::optional<int32_t> ToolSet::trigger() const {
    return format.place == ToolFormat::Place::anywhere ? token_of(opening.front().text)
                                                       : std::nullopt;
}

std::string ToolSet::marked(int32_t token, std::string text) const {
    if (const auto tag = std::ranges::find(tags_, token, &Tag::token); tag != tags_.end()) {
        return tag->word;
    }
    std::ranges::replace(text, mark, '\xfe'); // which is no more valid in UTF-8
    return text;
}

std::string ToolSet::unmarked(std::string_view text) const {
    std::string printed;
    for (size_t at = text.find(mark); at != std::string_view::npos; at = text.find(mark)) {
        printed += text.substr(0, at);
        text.remove_prefix(at);
        const auto tag = std::ranges::find_if(
            tags_, [&](const Tag &known) { return text.starts_with(known.word); });
        printed += tag == tags_.end() ? "" : tag->piece;
        text.remove_prefix(tag == tags_.end() ? 1 : tag->word.size());
    }
    return printed.append(text);
}

ToolError tool_error(const Tool &tool, std::string_view cause) {
    return ToolError(
        fmt::format("the tool '{:.{}}' cannot be used: {}", tool.name, max_tool_name_bytes, cause));
}

void check_tools(const ChatOptions &options) {
    if (options.tools.size() > max_tools || options.allowed_tools.size() > max_tools) {
        throw ToolError(
            fmt::format("there are more tools than the limit of {}; leave some out", max_tools));
    }
    std::set<std::string_view> names;
    for (const Tool &tool : options.tools) {
        if (tool.name.empty() || tool.name.size() > max_tool_name_bytes ||
            !std::ranges::all_of(tool.name, is_name_byte)) {
            throw tool_error(tool,
                             fmt::format("a name must have 1 to {} bytes, and no space, comma, "
                                         "double quote, backslash or bracket",
                                         max_tool_name_bytes));
        }
        if (!names.insert(tool.name).second) {
            throw tool_error(tool, "another has the same name; rename one of them");
        }
    }
    for (const std::string &name : options.allowed_tools) {
        if (!names.contains(name)) {
            throw ToolError(fmt::format(
                "the choice of tools names '{:.{}}', which is not among the tools; add it to them",
                name, max_tool_name_bytes));
        }
    }
    if (options.tool_choice == ToolChoice::required && names.empty()) {
        throw ToolError("a call of a tool is required, but no tools are given");
    }
}

} // namespace backplane
