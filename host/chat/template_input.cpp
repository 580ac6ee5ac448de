#include "template_input.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <deque>

#include "jinja/budget.hpp"
#include "jinja/error.hpp"
#include "jinja/json_reader.hpp"
#include "jinja/printing.hpp"
#include "tool_set.hpp"

namespace backplane {
namespace {

using jinja::Text;
using ToolList = TemplateTraits::ToolList;

// A message on its way to the template, whose content may have gained markers.
struct Turn {
    std::string role;
    Text content;
    std::string reasoning{};
    std::string name{};
    std::vector<ToolCall> calls{};
    std::string call_id{};
    Text tools{};
    std::string metadata{};
};
using Turns = std::vector<Turn>;

Text quoted_text(std::string_view text) {
    return Text(text, true);
}

// This stands for an image while turns are joined. A message cannot forge it, as it is not quoted.
constexpr std::string_view image_sign = "\x1a";

Text content_of(const ChatMessage &message, std::string_view image_text) {
    const std::string_view whole = message.content;
    Text content;
    size_t done = 0;
    for (const ChatImage &image : message.images) {
        const size_t offset = std::clamp(image.offset, done, whole.size());
        content.append(whole.substr(done, offset - done), true)
            .append(image_text.empty() ? image_sign : image_text);
        done = offset;
    }
    return content.append(whole.substr(done), true);
}

void add_paragraph(Text &text, const Text &more) {
    text.append(text.empty() || more.empty() ? "" : "\n\n").append(more);
}

// ---- Calls and their results ----

// Mistral's templates take only ids of nine letters and digits.
std::string short_id(const std::string &id) {
    constexpr size_t length = 9;
    if (id.size() == length &&
        std::ranges::all_of(id, [](uint8_t byte) { return std::isalnum(byte); })) {
        return id;
    }
    return fmt::format("{:016x}", std::hash<std::string>()(id)).substr(0, length);
}

// Gives every call an id, and every result the id and the name of its call.
Turns turns_of(std::span<const ChatMessage> messages, const TemplateTraits &traits,
               std::string_view image_text) {
    Turns turns;
    std::map<std::string, std::string> names; // by the id of a call
    std::map<std::string, std::string> numbered_ids;
    size_t call_count = 0;
    std::deque<std::string> unanswered;
    for (const ChatMessage &message : messages) {
        Turn &turn = turns.emplace_back(Turn{
            message.role == "developer" ? "system" : message.role, content_of(message, image_text),
            message.reasoning, message.name, message.tool_calls, message.tool_call_id});
        if (!turn.calls.empty()) {
            unanswered.clear();
        }
        for (ToolCall &call : turn.calls) {
            call.id = call.id.empty() ? fmt::format("call{:05}", names.size()) : call.id;
            call.id = traits.needs_short_ids ? short_id(call.id) : call.id;
            if (traits.format && traits.format->numbers_calls) {
                std::string &numbered = numbered_ids[call.id];
                call.id = numbered = fmt::format("functions.{}:{}", call.name, call_count++);
            }
            names[call.id] = call.name;
            unanswered.push_back(call.id);
        }
        if (turn.role == "tool") {
            if (const auto id = numbered_ids.find(turn.call_id); id != numbered_ids.end()) {
                turn.call_id = id->second;
            }
            if (!unanswered.empty()) {
                turn.call_id = turn.call_id.empty() ? unanswered.front() : turn.call_id;
                unanswered.pop_front();
            }
            turn.call_id = traits.needs_short_ids ? short_id(turn.call_id) : turn.call_id;
            turn.name = turn.name.empty() ? names[turn.call_id] : turn.name;
        }
    }
    return turns;
}

// Makes a turn of each call, which its result follows.
Turns with_single_calls(Turns turns) {
    Turns result;
    for (auto turn = turns.begin(); turn != turns.end();) {
        const std::vector<ToolCall> calls = std::exchange(turn->calls, {});
        result.push_back(std::move(*turn++));
        std::multimap<std::string, Turn> answers;
        for (; !calls.empty() && turn != turns.end() && turn->role == "tool"; ++turn) {
            answers.emplace(turn->call_id, *turn);
        }
        for (const ToolCall &call : calls) {
            if (&call != calls.data()) {
                result.push_back({"assistant"});
            }
            result.back().calls = {call};
            if (const auto answer = answers.lower_bound(call.id);
                answer != answers.end() && answer->first == call.id) {
                result.push_back(std::move(answers.extract(answer).mapped()));
            }
        }
        for (auto &[id, answer] : answers) {
            result.push_back(std::move(answer));
        }
    }
    return result;
}

// Templates go through the members of the arguments. A call that was cut off has none, and a client
// that sends it back must still get its answer, so its text becomes the only one.
jinja::Value arguments_value(const ToolCall &call) {
    const std::string_view key = call.is_custom ? custom_parameter : "arguments";
    if (!call.is_custom) {
        auto value = jinja::from_json(call.arguments.empty() ? "{}" : call.arguments);
        if (value && value->is(jinja::Kind::dict)) {
            return std::move(*value);
        }
    }
    return jinja::Entries{{Text(key), quoted_text(call.arguments)}};
}

// The formats of templates that write no calls have JSON or keywords.
Text arguments_text(const ToolCall &call, const ToolFormat &format) {
    const jinja::Value arguments = arguments_value(call);
    if (format.notation == ToolFormat::Notation::json) {
        return jinja::to_json(arguments, {});
    }
    std::vector<Text> keywords;
    for (const auto &[key, value] : arguments.entries()) {
        keywords.push_back(Text(key.text()).append("=").append(jinja::to_json(value, {})));
    }
    return Text("(").append(jinja::join(keywords, Text(", "))).append(")");
}

void write_calls_as_content(Turn &turn, const ToolFormat *format) {
    if (!format) {
        throw std::invalid_argument(
            "the messages have calls of tools, which the model's chat template cannot write; use a "
            "model that calls tools, or give another template with --chat-template-file");
    }
    turn.content.append(turn.content.empty() ? "" : "\n").append(format->opening);
    for (const ToolCall &call : turn.calls) {
        turn.content.append(&call == turn.calls.data() ? "" : format->separator)
            .append(fill_pattern(format->calls.front(), [&](Step::Kind kind) {
                if (kind == Step::Kind::id) {
                    return quoted_text(call.id.substr(call.id.rfind(':') + 1));
                }
                return kind == Step::Kind::name ? quoted_text(call.name)
                                                : arguments_text(call, *format);
            }));
    }
    turn.content.append(format->closing);
    turn.calls.clear();
}

// Takes turns of at most one call each.
Turns with_calls_as_metadata(Turns turns) {
    Turns result;
    for (Turn &turn : turns) {
        const std::vector<ToolCall> calls = std::exchange(turn.calls, {});
        turn.role = turn.role == "tool" ? "observation" : turn.role;
        if (calls.empty() || !turn.content.empty()) {
            result.push_back(std::move(turn));
        }
        for (const ToolCall &call : calls) {
            result.push_back({.role = "assistant",
                              .content = jinja::to_json(arguments_value(call), {}),
                              .metadata = call.name});
        }
    }
    return result;
}

void adapt_calls(Turns &turns, const TemplateTraits &traits) {
    if (traits.uses_metadata) {
        turns = with_calls_as_metadata(with_single_calls(std::move(turns)));
    } else if (traits.writes_calls && !traits.writes_parallel_calls) {
        turns = with_single_calls(std::move(turns));
    }
    for (Turn &turn : turns) {
        if (turn.role == "tool" && !traits.writes_results) {
            turn.role = "user";
        }
        if (!turn.calls.empty() && !traits.writes_calls) {
            write_calls_as_content(turn, traits.format);
        }
        if (!turn.calls.empty() && !turn.reasoning.empty() && !traits.writes_text_and_reasoning) {
            turn.reasoning.append(turn.content.empty() ? "" : "\n\n").append(turn.content.bytes());
            turn.content = {};
        }
    }
}

// ---- Tools ----

jinja::Value function_value(const Tool &tool, const TemplateTraits &traits) {
    std::string description = tool.description;
    if (tool.is_custom && tool.grammar) {
        description += fmt::format(
            "{}The input must match this {}:\n{}", description.empty() ? "" : "\n\n",
            tool.grammar->kind == GrammarSource::Kind::regex ? "regular expression" : "grammar",
            tool.grammar->text);
    }
    jinja::Entries fields = {{Text("name"), quoted_text(tool.name)}};
    if (!description.empty() || traits.needs_descriptions) {
        fields.emplace_back(Text("description"), quoted_text(description));
    }
    auto parameters = jinja::from_json(shown_parameters(tool));
    if (!parameters || !parameters->is(jinja::Kind::dict)) {
        throw tool_error(tool, "its parameters must be a JSON Schema, which is a JSON object");
    }
    fields.emplace_back(Text("parameters"), std::move(*parameters));
    return fields;
}

// For a template that looks for the tools in the system's message, or nowhere.
void list_in_system_turn(Turns &turns, const jinja::Values &functions,
                         const TemplateTraits &traits) {
    if (turns.empty() || turns.front().role != "system") {
        turns.insert(turns.begin(),
                     {"system", Text("You are a helpful assistant with some tools.")});
    }
    if (traits.tool_list == ToolList::system_member) {
        turns.front().tools = jinja::to_json(functions, {});
        return;
    }
    constexpr std::string_view placeholder = "$tools";
    const std::string_view listing = traits.format->listing;
    Text text(listing.substr(0, listing.find(placeholder)));
    for (const jinja::Value &function : functions) {
        text.append(jinja::to_json(function, {})).append("\n");
    }
    text.append(listing.substr(listing.find(placeholder) + placeholder.size()));
    add_paragraph(turns.front().content, text);
}

// ---- Roles ----

// A system message that the template cannot take joins its neighbour, or becomes the user's. None
// moves to an earlier turn, whose text the cache may hold.
Turns with_system_turns_placed(Turns turns, const TemplateTraits &traits) {
    Turns result;
    std::optional<Text> waiting;
    const auto can_hold_it = [](const Turn &turn) { return turn.role != "assistant"; };
    for (Turn &turn : turns) {
        if (turn.role == "system" &&
            !(traits.has_system && (result.empty() || traits.has_later_system))) {
            if (!result.empty() && can_hold_it(result.back())) {
                add_paragraph(result.back().content, turn.content);
            } else {
                add_paragraph(waiting ? *waiting : waiting.emplace(), turn.content);
            }
            continue;
        }
        if (waiting && can_hold_it(turn)) {
            add_paragraph(*waiting, turn.content);
            turn.content = std::move(*waiting);
        } else if (waiting) {
            result.push_back({"user", std::move(*waiting)});
        }
        waiting.reset();
        result.push_back(std::move(turn));
    }
    if (waiting) {
        result.push_back({"user", std::move(*waiting)});
    }
    return result;
}

Turns with_roles_alternating(Turns turns, const TemplateTraits &traits) {
    Turns result;
    for (Turn &turn : turns) {
        Turn *last = result.empty() ? nullptr : &result.back();
        const bool repeats = last && last->role == turn.role && last->calls.empty() &&
                             (turn.role == "user" || turn.role == "assistant");
        const bool follows_result = last && last->role == "tool" && turn.role == "user";
        if ((repeats && !traits.allows_repeated_role) ||
            (follows_result && !traits.allows_user_after_result)) {
            add_paragraph(last->content, turn.content);
            last->reasoning += turn.reasoning;
            last->calls = std::move(turn.calls);
        } else {
            result.push_back(std::move(turn));
        }
    }
    return result;
}

// ---- Values ----

// Some templates make a control token of the role: '<|' + role + '|>'
Text role_text(std::string_view role) {
    constexpr std::array usual = {"system", "user", "assistant", "tool"};
    return Text(role, std::ranges::find(usual, role) == usual.end());
}

jinja::Value call_value(const ToolCall &call, const TemplateTraits &traits) {
    const jinja::Value arguments = arguments_value(call);
    const jinja::Entries function = {
        {Text("name"), quoted_text(call.name)},
        {Text("arguments"),
         traits.needs_text_arguments ? jinja::Value(jinja::to_json(arguments, {})) : arguments}};
    return jinja::Entries{{Text("id"), quoted_text(call.id)},
                          {Text("type"), Text("function")},
                          {Text("function"), function}};
}

jinja::Value content_value(Text content, const TemplateTraits &traits) {
    const std::vector<Text> texts = split_at_own(content, image_sign);
    if (texts.size() == 1 && !traits.needs_parts) {
        return content;
    }
    jinja::Values parts;
    for (const Text &text : texts) {
        if (&text != texts.data()) {
            parts.emplace_back(jinja::Entries{{Text("type"), Text("image")}});
        }
        if (!text.empty() || texts.size() == 1) {
            parts.emplace_back(jinja::Entries{{Text("type"), Text("text")}, {Text("text"), text}});
        }
    }
    return parts;
}

jinja::Value turn_value(Turn turn, const TemplateTraits &traits) {
    jinja::Entries fields = {{Text("role"), role_text(turn.role)},
                             {Text("content"), content_value(std::move(turn.content), traits)}};
    const auto add = [&](std::string_view key, Text text) {
        if (!text.empty()) {
            fields.emplace_back(Text(key), std::move(text));
        }
    };
    add("reasoning_content", quoted_text(turn.reasoning));
    add("thinking", quoted_text(turn.reasoning)); // for gpt-oss
    add("name", quoted_text(turn.name));
    add("tool_call_id", quoted_text(turn.call_id));
    add("metadata", quoted_text(turn.metadata));
    add("tools", std::move(turn.tools));
    if (!turn.calls.empty()) {
        jinja::Values calls;
        for (const ToolCall &call : turn.calls) {
            calls.push_back(call_value(call, traits));
        }
        fields.emplace_back(Text("tool_calls"), std::move(calls));
    }
    return fields;
}

} // namespace

jinja::Variables conversation_variables(std::span<const ChatMessage> messages,
                                        std::span<const Tool> tools, const TemplateTraits &traits,
                                        std::string_view image_text) {
    const jinja::Budget budget(jinja::max_steps);
    Turns turns = turns_of(messages, traits, image_text);
    adapt_calls(turns, traits);
    turns = with_roles_alternating(with_system_turns_placed(std::move(turns), traits), traits);

    jinja::Variables variables = {{"tools", nullptr}};
    if (!tools.empty()) {
        jinja::Values functions;
        jinja::Values wrapped;
        for (const Tool &tool : tools) {
            functions.push_back(function_value(tool, traits));
            wrapped.emplace_back(jinja::Entries{{Text("type"), Text("function")},
                                                {Text("function"), functions.back()}});
        }
        if (traits.tool_list == ToolList::variable || traits.tool_list == ToolList::xml_variable) {
            variables[traits.tool_list == ToolList::variable ? "tools" : "xml_tools"] = wrapped;
        } else {
            list_in_system_turn(turns, functions, traits);
        }
    }
    jinja::Values values;
    for (Turn &turn : turns) {
        values.push_back(turn_value(std::move(turn), traits));
    }
    variables["messages"] = std::move(values);
    return variables;
}

std::vector<Text> split_at_own(const Text &text, std::string_view separator) {
    std::vector<Text> pieces;
    size_t start = 0;
    for (size_t at = 0; (at = text.bytes().find(separator, at)) != Text::npos; ++at) {
        if (!text.has_quoted_bytes(at, separator.size())) {
            pieces.push_back(text.part(start, at));
            start = at + separator.size();
        }
    }
    pieces.push_back(text.part(start));
    return pieces;
}

Text fill_pattern(std::string_view pattern, const std::function<Text(Step::Kind)> &placeholder) {
    Text text;
    for (const Step &step : steps_of(pattern)) {
        text.append(step.space)
            .append(step.kind == Step::Kind::word ? Text(step.text) : placeholder(step.kind));
    }
    return text;
}

} // namespace backplane
