#include "tool_grammar.hpp"

#include <algorithm>
#include <ranges>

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
        if (tools_.allows_parallel_calls) {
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
        const bool may_open_reply = tools_.format.place == ToolFormat::Place::start;
        if (!allows_text) {
            return may_open_reply ? calls : fmt::format("GAP? {} {}", item(opening), calls);
        }
        std::string text = may_open_reply ? fmt::format("ANY & ~({} ANY)", call_heads()) : "ANY";
        if (opening.empty()) {
            return fmt::format("{} | {}", define("TEXT", text), calls);
        }
        if (is_text(opening.first(1))) {
            text += fmt::format(" & ~(ANY {} ANY)", word(opening.front().text));
        }
        return fmt::format("{} ({} {})?{}", define("TEXT", text), item(opening), calls,
                           may_open_reply ? " | " + calls : "");
    }

    // Returns a terminal for each text that the parser takes for the start of a call.
    std::string call_heads() const {
        std::vector<std::string> names;
        for (const ToolSet::Entry &entry : entries_) {
            names.push_back(json_string(entry.tool.name));
        }
        std::vector<std::string> heads;
        for (const StepSpan steps : tools_.calls) {
            const StepSpan head = steps.first(position_of(Step::Kind::arguments, steps) + 1);
            const size_t after_name = position_of(Step::Kind::name, steps) + 1;
            if (is_text(head)) {
                heads.push_back(fmt::format(R"({} {} {} "{{")", item(head.first(after_name)),
                                            any_of(names), item(head.subspan(after_name))));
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
        case ToolFormat::Notation::keywords:
            return keywords_of(entry.parameters);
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
        case ToolFormat::Notation::keywords:
            return fmt::format(R"lark("({}=\"" %escaped {} "\")")lark", custom_parameter, input);
        default:
            return member_of(json_string(custom_parameter), input);
        }
    }

    // Returns a terminal for the keys that match `pattern` and that the schema does not name.
    std::string other_keys(const ToolParameters &parameters, std::string pattern) {
        for (const Parameter &parameter : parameters.named) {
            pattern += " & ~" + json_string(parameter.name);
        }
        return define("KEY", pattern);
    }

    // Models write these in any order, and one that was passed over must not be lost. So optional
    // members may stand anywhere among the required ones, and the parser drops any that repeats.
    std::string members_of(const ToolParameters &parameters) {
        std::vector<std::string> required;
        std::vector<std::string> optional;
        for (const Parameter &parameter : parameters.named) {
            (parameter.is_required ? required : optional)
                .push_back(member_of(json_string(parameter.name), value_of(parameter)));
        }
        if (parameters.others) {
            optional.push_back(
                member_of(other_keys(parameters, R"(/[^<>\n]+/)"), value_of(*parameters.others)));
        }
        const std::string filler =
            optional.empty() ? R"("")" : define("optional", any_of(optional)) + "*";
        std::string members = filler;
        for (const std::string &member : required) {
            members += fmt::format(" {} {}", member, filler);
        }
        return members;
    }

    // From the last parameter back, `first` has the arguments if none came before them, and `later`
    // has them with a comma before each.
    std::string keywords_of(const ToolParameters &parameters) {
        std::string first = R"("")";
        std::string later;
        const auto keyword = [&](const std::string &key, const Parameter &parameter) {
            return define("keyword", fmt::format(R"({} "=" {})", key, value_of(parameter)));
        };
        if (parameters.others) {
            const std::string other =
                keyword(other_keys(parameters, "/[A-Za-z_][A-Za-z0-9_]*/"), *parameters.others);
            later = fmt::format(R"(("," GAP? {})*)", other);
            first = fmt::format("({} {})?", other, later);
        }
        for (const Parameter &parameter : parameters.named | std::views::reverse) {
            const std::string given = keyword(json_string(parameter.name), parameter);
            first = define("first", fmt::format("{} {}{}", given, later,
                                                parameter.is_required ? "" : " | " + first));
            later = define("later", fmt::format(R"(("," GAP? {}){} {})", given,
                                                parameter.is_required ? "" : "?", later));
        }
        return fmt::format(R"lark("(" GAP? {} GAP? ")")lark", first);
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
            choices.push_back(tools_.member.empty() ? python_string(parameter)
                                                    : bare_string(parameter));
        }
        if (!parameter.first_bytes().empty()) {
            choices.push_back("%json " + parameter.json_schema);
        }
        return any_of(choices);
    }

    std::string bare_string(const Parameter &parameter) {
        std::string text = parameter.has_only_types ? "ANY" : "%string " + parameter.string_schema;
        const StepSpan steps = tools_.member;
        if (const StepSpan ending = steps.subspan(position_of(Step::Kind::value, steps) + 1);
            is_text(ending)) {
            text += fmt::format(" & ~(ANY{} ANY)", item(ending));
        }
        // The parser would take a string that looks like another type for that, valid or not.
        for (const char byte : parameter.has_only_types ? "" : parameter.first_bytes()) {
            text += fmt::format(R"( & ~("{}" ANY))", byte);
        }
        return string_terminal(text);
    }

    std::string python_string(const Parameter &parameter) {
        const std::string single_quoted =
            string_terminal(parameter.has_only_types ? R"(/([^'\\]|\\[\\'"nrt])*/)"
                                                     : fmt::format(R"(%string {} & /[^'\\]*/)",
                                                                   parameter.string_schema));
        return fmt::format(R"("'" {} "'" | %json {})", single_quoted, parameter.string_schema);
    }

    std::string string_terminal(const std::string &text) {
        std::string &name = strings_[text];
        return name.empty() ? name = define("STRING", text) : name;
    }

    const ToolSet &tools_;
    std::span<const ToolSet::Entry> entries_;
    std::string lark_;
    size_t definition_count_ = 0;
    std::map<std::string, std::string> strings_; // the names of terminals, by their bodies
};

// Returns the error of the tools, with the name of the one that causes it. Halving finds that.
std::invalid_argument blame(const ToolSet &tools, std::span<const ToolSet::Entry> entries,
                            const std::invalid_argument &error, const GrammarCompiler &compiler) {
    if (entries.size() == 1) {
        return tool_error(entries.front().tool, error.what());
    }
    for (const auto half :
         {entries.first(entries.size() / 2), entries.subspan(entries.size() / 2)}) {
        try {
            compiler.compile(CallGrammarWriter(tools, half).write(false));
        } catch (const std::invalid_argument &error_of_half) {
            return blame(tools, half, error_of_half, compiler);
        }
    }
    return std::invalid_argument(
        fmt::format("the tools cannot be used together: {}", error.what()));
}

} // namespace

std::string lark_word(std::string_view word, std::optional<int32_t> token) {
    return token ? fmt::format("<[{}]>", *token) : json_string(word);
}

std::shared_ptr<const Grammar> compile_calls(const ToolSet &tools, bool allows_text,
                                             const GrammarCompiler &compiler) {
    try {
        return compiler.compile(CallGrammarWriter(tools, tools.entries).write(allows_text));
    } catch (const std::invalid_argument &error) {
        throw blame(tools, tools.entries, error, compiler);
    }
}

} // namespace backplane
