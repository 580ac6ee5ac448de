#include "tool_grammar.hpp"

#include <algorithm>

#include <fmt/format.h>

namespace backplane {
namespace {

using StepSpan = std::span<const Step>;

size_t position_of(Step::Kind kind, StepSpan steps) {
    return static_cast<size_t>(std::ranges::find(steps, kind, &Step::kind) - steps.begin());
}

std::string any_of(const std::vector<std::string> &choices) {
    return fmt::format("({})", fmt::join(choices, " | "));
}

// Writes Lark. An "item" is a piece of it that can stand in a rule.
class CallGrammarWriter {
public:
    CallGrammarWriter(const ToolSet &tools, std::span<const ToolSet::Entry> entries)
        : tools_(tools), entries_(entries),
          lark_(fmt::format("GAP: /[ \\t\\r\\n]{{1,{}}}/\nANY: /(?s:.*)/\n", max_gap_bytes)) {}

    GrammarSource write(bool allows_text) {
        std::vector<std::string> arguments;
        for (const ToolSet::Entry &entry : entries_) {
            arguments.push_back(define("arguments", arguments_of(entry)));
        }
        std::vector<std::string> forms;
        for (const ToolSet::Steps &steps : tools_.calls) {
            forms.push_back(call_of(steps, arguments));
        }
        const std::string call = define("call", any_of(forms));
        std::string calls = call;
        if (!tools_.separator.empty()) {
            calls += fmt::format(" ({} {})*", item(tools_.separator), call);
        }
        calls += fmt::format(" {} GAP?", item(tools_.closing));
        lark_ += fmt::format("start: {}\n", start_with(calls, allows_text));
        return {GrammarSource::Kind::lark, std::move(lark_)};
    }

private:
    // Returns the name of the new rule, or of the new terminal if `stem` is in capitals.
    std::string define(std::string_view stem, std::string_view body) {
        std::string name = fmt::format("{}_{}", stem, definition_count_++);
        lark_ += fmt::format("{}: {}\n", name, body);
        return name;
    }

    std::string word(std::string_view marked) const {
        return lark_word(marked, tools_.token_of(marked));
    }

    // A placeholder other than $id gives only its gap.
    std::string item(StepSpan steps) const {
        std::string text;
        for (const Step &step : steps) {
            text += step.follows_gap ? " GAP?" : "";
            if (step.kind == Step::Kind::word) {
                text += " " + word(step.text);
            } else if (step.kind == Step::Kind::id) {
                text += " /[A-Za-z0-9]{1,32}/";
            }
        }
        return text;
    }

    bool is_text(StepSpan steps) const {
        return std::ranges::none_of(
            steps, [&](const Step &step) { return tools_.token_of(step.text).has_value(); });
    }

    std::string start_with(const std::string &calls, bool allows_text) {
        const StepSpan opening = tools_.opening;
        if (tools_.format.place == ToolFormat::Place::header) { // The prompt may have the opening.
            return fmt::format("({})? {}", item(opening), calls);
        }
        if (!allows_text) {
            return fmt::format("{} {} {}", opening.empty() ? "" : "GAP?", item(opening), calls);
        }
        if (tools_.format.place == ToolFormat::Place::start) {
            return fmt::format("{} | {}", define("TEXT", "ANY & ~(" + call_heads() + " ANY)"),
                               calls);
        }
        const std::string text =
            define("TEXT", fmt::format("ANY & ~(ANY {} ANY)", word(opening.front().text)));
        return fmt::format("{} ({} {})?", text, item(opening), calls);
    }

    // Returns a terminal for each text that the parser takes for the start of a call.
    std::string call_heads() const {
        std::vector<std::string> names;
        for (const ToolSet::Entry &entry : entries_) {
            names.push_back(json_string(entry.tool.name));
        }
        std::vector<std::string> heads;
        for (const StepSpan steps : tools_.calls) {
            const StepSpan head = steps.first(position_of(Step::Kind::arguments, steps));
            const size_t after_name = position_of(Step::Kind::name, steps) + 1;
            if (is_text(head)) {
                heads.push_back(fmt::format("{} {} {}", item(head.first(after_name)), any_of(names),
                                            item(head.subspan(after_name))));
            }
        }
        return any_of(heads);
    }

    std::string call_of(StepSpan steps, const std::vector<std::string> &arguments) const {
        const size_t after_name = position_of(Step::Kind::name, steps) + 1;
        const size_t after_arguments = position_of(Step::Kind::arguments, steps) + 1;
        const std::string between = item(steps.first(after_arguments).subspan(after_name));
        std::vector<std::string> choices;
        for (size_t index = 0; index < entries_.size(); ++index) {
            choices.push_back(fmt::format("{}{} {}", json_string(entries_[index].tool.name),
                                          between, arguments[index]));
        }
        return fmt::format("{} {}{}", item(steps.first(after_name)), any_of(choices),
                           item(steps.subspan(after_arguments)));
    }

    std::string arguments_of(const ToolSet::Entry &entry) {
        if (entry.tool.is_custom && entry.tool.grammar) {
            return custom_arguments(*entry.tool.grammar);
        }
        const std::string &schema = entry.parameters.schema;
        switch (tools_.format.notation) {
        case ToolFormat::Notation::json:
            return "%json " + schema;
        case ToolFormat::Notation::quoted:
            return fmt::format("%json {} {}", word(tools_.quote), schema);
        default:
            return members_of(entry.parameters);
        }
    }

    std::string custom_arguments(const GrammarSource &grammar) {
        if (grammar.kind == GrammarSource::Kind::json_schema) {
            throw std::invalid_argument("its input can follow a grammar, but no JSON Schema");
        }
        const std::string input = fmt::format("%{} {}",
                                              grammar.kind == GrammarSource::Kind::regex  ? "regex"
                                              : grammar.kind == GrammarSource::Kind::gbnf ? "gbnf"
                                                                                          : "lark",
                                              json_string(grammar.text));
        switch (tools_.format.notation) {
        case ToolFormat::Notation::json:
            return fmt::format(
                R"("{{" GAP? "\"{}\"" GAP? ":" GAP? "\"" %escaped {} "\"" GAP? "}}")",
                custom_parameter, input);
        case ToolFormat::Notation::quoted:
            return fmt::format(R"("{{{}:" {} {} {} "}}")", custom_parameter, word(tools_.quote),
                               input, word(tools_.quote));
        default:
            return member_of(json_string(custom_parameter), input);
        }
    }

    std::string members_of(const ToolParameters &parameters) {
        std::string members = R"("")";
        std::string other_keys = R"(/[^<>\n]+/)";
        for (const Parameter &parameter : parameters.named) {
            const std::string key = json_string(parameter.name);
            members += fmt::format(" ({}){}", member_of(key, value_of(parameter)),
                                   parameter.is_required ? "" : "?");
            other_keys += " & ~" + key;
        }
        if (parameters.others) {
            members += fmt::format(
                " ({})*", member_of(define("KEY", other_keys), value_of(*parameters.others)));
        }
        return members;
    }

    std::string member_of(std::string_view key, std::string_view value) const {
        const StepSpan steps = tools_.member;
        const size_t after_key = position_of(Step::Kind::key, steps) + 1;
        const size_t after_value = position_of(Step::Kind::value, steps) + 1;
        return fmt::format("{} {}{} {}{}", item(steps.first(after_key)), key,
                           item(steps.first(after_value).subspan(after_key)), value,
                           item(steps.subspan(after_value)));
    }

    std::string value_of(const Parameter &parameter) {
        std::vector<std::string> choices;
        for (const Parameter::Constant &constant : Parameter::constants) {
            if ((parameter.types & constant.type) != 0) {
                choices.push_back(json_string(constant.json));
                choices.push_back(json_string(constant.python));
            }
        }
        if ((parameter.types & Parameter::string_type) != 0) {
            choices.push_back(bare_string(parameter));
        }
        if (!parameter.first_bytes().empty()) {
            choices.push_back("%json " + parameter.json_schema);
        }
        return any_of(choices);
    }

    std::string bare_string(const Parameter &parameter) {
        std::string text = parameter.has_only_types ? "ANY" : "%string " + parameter.schema;
        const StepSpan steps = tools_.member;
        if (const StepSpan ending = steps.subspan(position_of(Step::Kind::value, steps) + 1);
            is_text(ending)) {
            text += fmt::format(" & ~(ANY{} ANY)", item(ending));
        }
        // The parser would take a string that looks like another type for that, valid or not.
        for (const char byte : parameter.has_only_types ? "" : parameter.first_bytes()) {
            text += fmt::format(R"( & ~("{}" ANY))", byte);
        }
        std::string &name = strings_[text];
        return name.empty() ? name = define("STRING", text) : name;
    }

    const ToolSet &tools_;
    std::span<const ToolSet::Entry> entries_;
    std::string lark_;
    size_t definition_count_ = 0;
    std::map<std::string, std::string> strings_; // the names of terminals, by their bodies
};

} // namespace

std::string lark_word(std::string_view word, std::optional<int32_t> token) {
    return token ? fmt::format("<[{}]>", *token) : json_string(word);
}

std::shared_ptr<const Grammar> compile_calls(const ToolSet &tools, bool allows_text,
                                             const GrammarCompiler &compiler) {
    try {
        return compiler.compile(CallGrammarWriter(tools, tools.entries).write(allows_text));
    } catch (const std::invalid_argument &error_of_all) {
        for (const ToolSet::Entry &entry : tools.entries) {
            try {
                compiler.compile(CallGrammarWriter(tools, {&entry, 1}).write(false));
            } catch (const std::invalid_argument &error) {
                throw tool_error(entry.tool, error.what());
            }
        }
        throw std::invalid_argument(
            fmt::format("the tools cannot be used together: {}", error_of_all.what()));
    }
}

} // namespace backplane
