// The only file that includes CLI11, which is slow to compile.
#include "command_line.hpp"

#include <algorithm>
#include <map>

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include "words.hpp"

namespace backplane {
namespace {

using Option = CommandLine::Option;

bool is_positional(const Option &option) {
    return !option.names.starts_with('-');
}

// Such a value, written "[=FILE]", can only follow an equals sign. Without one it is empty.
bool has_optional_value(const Option &option) {
    return option.value_name.starts_with("[=");
}

// CLI11 takes no long option with one dash, so it knows -ngl as --ngl.
std::string cli11_spelling(const std::string &name) {
    const bool is_long_with_one_dash = name.size() > 2 && name[0] == '-' && name[1] != '-';
    return is_long_with_one_dash ? "-" + name : name;
}

void declare(CLI::App &app, const Option &option) {
    const bool is_optional = option.names.starts_with('[');
    std::vector<std::string> names = split_list(
        is_optional ? option.names.substr(1, option.names.size() - 2) : option.names, ',');
    std::ranges::transform(names, names.begin(), cli11_spelling);
    const std::string joined = fmt::to_string(fmt::join(names, ","));

    CLI::Option *declared = option.value_name.empty()
                                ? app.add_flag(joined)->disable_flag_override()
                                : app.add_option(joined)->type_name(option.value_name);
    if (is_positional(option)) {
        declared->required(!is_optional);
    } else {
        declared->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
    }
    declared->each([&option](const std::string &value) {
        try {
            option.handler(value);
        } catch (const UsageError &error) {
            throw UsageError(
                fmt::format("{}: {}", split_list(option.names, ',').front(), error.what()));
        }
    });
}

// Respells the options for CLI11 and leaves their values alone, so that `-p -hf` is a prompt. CLI11
// would read a mistyped -tmp as `-t mp`, so unknown options are caught here.
std::vector<std::string> respell(const std::vector<std::string> &arguments,
                                 const std::vector<Option> &options) {
    std::vector<std::string> known = {"-h", "--help"};
    std::map<std::string, bool> takes_value;
    std::map<std::string, bool> may_omit_value;
    for (const Option &option : options) {
        for (const std::string &name : split_list(option.names, ',')) {
            known.push_back(name);
            takes_value[name] = !option.value_name.empty();
            may_omit_value[name] = has_optional_value(option);
        }
    }

    std::vector<std::string> respelled;
    for (auto word = arguments.begin(); word != arguments.end(); ++word) {
        if (*word == "--") {
            respelled.insert(respelled.end(), word, arguments.end());
            break;
        }
        if (word->size() < 2 || !word->starts_with('-')) {
            respelled.push_back(*word);
            continue;
        }
        const std::string name = word->substr(0, word->find('='));
        if (std::ranges::count(known, name) == 0) {
            const std::string nearest = nearest_word(name, known);
            throw UsageError(fmt::format("there is no option {}; {}", name,
                                         nearest.empty() ? "--help lists the options"
                                                         : "did you mean " + nearest + "?"));
        }
        respelled.push_back(cli11_spelling(name));
        if (name != *word) {
            if (!takes_value[name]) {
                throw UsageError(fmt::format("{} takes no value; leave out the '='", name));
            }
            respelled.push_back(word->substr(name.size() + 1));
        } else if (may_omit_value[name]) {
            respelled.emplace_back();
        } else if (takes_value[name]) {
            if (++word == arguments.end()) {
                throw UsageError(fmt::format("{} needs a value after it", name));
            }
            respelled.push_back(*word);
        }
    }
    return respelled;
}

// CLI11's own would show the options as it knows them, not as people type them.
std::string help_text(const std::string &name, const std::string &summary,
                      const std::vector<Option> &options) {
    std::string usage = name;
    std::string table;
    for (const Option &option : options) {
        std::string label = fmt::to_string(fmt::join(split_list(option.names, ','), ", "));
        if (is_positional(option)) {
            usage += " " + label;
        } else {
            label += (has_optional_value(option) ? "" : " ") + option.value_name;
        }
        // The manual pages and the completions are made from this table, by its two spaces.
        table += fmt::format("  {:<29}  {}\n", label, option.help);
    }
    return fmt::format("{}.\n\nUsage: {} [OPTIONS]\n\n{}", summary, usage, table);
}

} // namespace

void CommandLine::parse() const {
    CLI::App app;
    app.allow_windows_style_options(false); // /model is a path on every system
    for (const Option &option : options_) {
        declare(app, option);
    }
    std::vector<std::string> words = respell(arguments_, options_);
    std::ranges::reverse(words); // CLI11 takes them from the back
    try {
        app.parse(words);
    } catch (const CLI::CallForHelp &) {
        throw HelpRequest{help_text(name_, summary_, options_)};
    } catch (const CLI::ExtrasError &) {
        throw UsageError(fmt::format("'{}' belongs to no option; put quotes around text that has "
                                     "spaces, or see {} --help",
                                     app.remaining().front(), name_));
    } catch (const CLI::ParseError &error) {
        throw UsageError(fmt::format("{}; see {} --help", error.what(), name_));
    }
    for (const auto &action : actions_) {
        action();
    }
}

} // namespace backplane
