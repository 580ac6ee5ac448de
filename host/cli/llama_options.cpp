#include "llama_options.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "commands.hpp"
#include "common_options.hpp"
#include "json_output.hpp"
#include "words.hpp"

namespace backplane {
namespace {

using Fate = LlamaOptionGroup::Fate;

bool is_for(const LlamaOptionGroup &group, const std::string &command) {
    return std::ranges::count(split_list(group.commands, ','), command) != 0;
}

std::string first_of(std::string_view names) {
    return std::string(names.substr(0, names.find(',')));
}

// llama.cpp undoes a flag whose variable is LLAMA_ARG_X if that is off, or LLAMA_ARG_NO_X is on.
std::vector<std::string> variables_of(const LlamaOption &row) {
    const std::string name = row.variable;
    if (name.empty()) {
        return {};
    }
    if (name == "API_KEY") {
        return {"LLAMA_API_KEY", "LLAMA_ARG_API_KEY"};
    }
    if (*row.undoes != '\0') {
        return {"LLAMA_ARG_NO_" + name, "!LLAMA_ARG_" + name};
    }
    return {"LLAMA_ARG_" + name};
}

bool is_harmless(const LlamaOption &row, const std::string &value) {
    return std::ranges::any_of(split_list(row.harmless, '|'), [&](const std::string &harmless) {
        try {
            return harmless == value || CommandLine::parse_value<double>(harmless) ==
                                            CommandLine::parse_value<double>(value);
        } catch (const UsageError &) {
            return false;
        }
    });
}

CommandLine::Handler refusal(const LlamaOption &row, std::string reason) {
    return [&row, reason = std::move(reason)](const std::string &value) {
        if (!is_harmless(row, value)) {
            throw UsageError(reason);
        }
    };
}

// `run` and `chat` are both llama-cli, so each takes the other's options.
CommandLine::Option stand_in(const LlamaOptionGroup &group, const LlamaOption &row,
                             const std::string &command) {
    CommandLine::Option option{
        .names = row.names, .value_name = row.value_name, .handler = [](const std::string &) {}};
    const bool is_cli = command == "run" || command == "chat";
    const bool is_own = is_for(group, command);
    if (!is_own && !(is_cli && (is_for(group, "run") || is_for(group, "chat")))) {
        const std::string owner = first_of(group.commands);
        option.handler = [owner](const std::string &) {
            throw UsageError(fmt::format("it is an option of `backplane {}`", owner));
        };
    } else if (group.fate == Fate::refused) {
        option.handler = refusal(row, group.note);
        option.variables = variables_of(row);
    } else if (group.fate == Fate::honoured && is_own) {
        option.handler = refusal(row, "this command cannot do that; leave it out");
    }
    return option;
}

// Returns the arguments that every command takes.
std::vector<std::string> common_arguments(const std::vector<std::string> &arguments) {
    std::vector<std::string> kept;
    for (size_t i = 0; i < arguments.size(); ++i) {
        if (const size_t count = std::min(common_option_words(arguments[i]), arguments.size() - i);
            count != 0) {
            kept.insert(kept.end(), &arguments[i], &arguments[i] + count);
            i += count - 1;
        }
    }
    return kept;
}

// These options of llama.cpp are commands here.
void add_commands(CommandLine &line) {
    for (const auto &[names, command] : {std::pair("--version", "--version"),
                                         {"--list-devices", "--list-devices"},
                                         {"-cl,--cache-list", "list"}}) {
        line.add({names, "", "", [&line, name = command](const std::string &) {
                      throw OtherCommand{name, common_arguments(line.arguments())};
                  }});
    }
}

const char *fate_name(Fate fate) {
    return fate == Fate::honoured ? "honoured" : fate == Fate::accepted ? "accepted" : "refused";
}

void print_option_rows() {
    Json rows = Json::array();
    for (const LlamaOptionGroup &group : llama_option_table()) {
        for (const LlamaOption &row : group.options) {
            rows.push_back({{"names", split_list(row.names, ',')},
                            {"value", row.value_name},
                            {"variables", variables_of(row)},
                            {"harmless", split_list(row.harmless, '|')},
                            {"fate", fate_name(group.fate)},
                            {"commands", split_list(group.commands, ',')},
                            {"note", group.note}});
        }
    }
    print_json(rows);
}

std::string markdown_cell(const LlamaOption &row) {
    std::string cell = fmt::format("`{}`", fmt::join(split_list(row.names, ','), " "));
    if (*row.harmless != '\0') {
        cell += fmt::format(" (but for {})", fmt::join(split_list(row.harmless, '|'), " or "));
    }
    return cell;
}

void print_option_tables() {
    for (const auto &[fate, heading] : {std::pair(Fate::honoured, "Honoured"),
                                        {Fate::accepted, "Accepted"},
                                        {Fate::refused, "Refused"}}) {
        fmt::print("\n## {}\n\n| Options | Commands | Note |\n|---|---|---|\n", heading);
        for (const LlamaOptionGroup &group : llama_option_table()) {
            if (group.fate == fate) {
                std::vector<std::string> cells;
                std::ranges::transform(group.options, std::back_inserter(cells), markdown_cell);
                fmt::print("| {} | {} | {} |\n", fmt::join(cells, ", "),
                           fmt::join(split_list(group.commands, ','), ", "), group.note);
            }
        }
    }
}

} // namespace

void add_llama_options(CommandLine &line) {
    const std::string command = line.command();
    for (const LlamaOptionGroup &group : llama_option_table()) {
        const bool is_own = is_for(group, command);
        for (const LlamaOption &row : group.options) {
            CommandLine::Option *declared = nullptr;
            std::string missing;
            for (const std::string &name : split_list(row.names, ',')) {
                if (CommandLine::Option *option = line.find(name)) {
                    declared = option;
                } else {
                    missing += ',' + name;
                }
            }
            if (!declared) {
                line.add(stand_in(group, row, command));
            } else if (is_own) {
                declared->names += missing;
                std::ranges::move(variables_of(row), std::back_inserter(declared->variables));
            }
        }
    }
    for (const LlamaOptionGroup &group : llama_option_table()) {
        for (const LlamaOption &row : group.options) {
            if (CommandLine::Option *undone = line.find(row.undoes)) {
                undone->opposite = first_of(row.names);
                line.find(undone->opposite)->opposite = row.undoes;
            }
        }
    }
    add_commands(line);
}

std::string find_chat_option(CommandLine &line) {
    for (const LlamaOptionGroup &group : llama_option_table()) {
        if (group.fate == Fate::honoured && is_for(group, "chat") && !is_for(group, "run")) {
            for (const LlamaOption &row : group.options) {
                if (line.has(first_of(row.names))) {
                    return first_of(row.names);
                }
            }
        }
    }
    return "";
}

void llama_options_command(CommandLine &line) {
    bool prints_json = false;
    line.flag("--json", prints_json, "Print the result as JSON, with each option's variables");
    line.parse();
    (prints_json ? print_option_rows : print_option_tables)();
}

} // namespace backplane
