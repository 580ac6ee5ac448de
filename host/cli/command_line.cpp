#include "command_line.hpp"

#include <algorithm>
#include <map>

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

const Option help_option{"-h,--help"};

const Option &find_option(const std::string &name, const std::vector<Option> &options) {
    std::vector<std::string> known = split_list(help_option.names, ',');
    if (std::ranges::count(known, name) != 0) {
        return help_option;
    }
    for (const Option &option : options) {
        for (const std::string &candidate : split_list(option.names, ',')) {
            if (candidate == name) {
                return option;
            }
            known.push_back(candidate);
        }
    }
    const std::string nearest = nearest_word(name, known);
    throw UsageError(fmt::format("there is no option {}; {}", name,
                                 nearest.empty() ? "--help lists the options"
                                                 : "did you mean " + nearest + "?"));
}

// Holds the values of each option that was given. The words that belong to none are under null.
using GivenValues = std::map<const Option *, std::vector<std::string>>;

// The word after an option is its value whatever it looks like, so `-p -hf` is a prompt.
GivenValues sort_arguments(const std::vector<std::string> &arguments,
                           const std::vector<Option> &options) {
    GivenValues given;
    const auto add_positional = [&](const std::string &word) {
        const auto next = std::ranges::find_if(options, [&](const Option &option) {
            return is_positional(option) && !given.contains(&option);
        });
        given[next == options.end() ? nullptr : &*next].push_back(word);
    };
    for (auto word = arguments.begin(); word != arguments.end(); ++word) {
        if (*word == "--") {
            std::for_each(word + 1, arguments.end(), add_positional);
            break;
        }
        if (word->size() < 2 || !word->starts_with('-')) {
            add_positional(*word);
            continue;
        }
        const std::string name = word->substr(0, word->find('='));
        const Option &option = find_option(name, options);
        std::string &value = given[&option].emplace_back();
        if (name != *word) {
            if (option.value_name.empty()) {
                throw UsageError(fmt::format("{} takes no value; leave out the '='", name));
            }
            value = word->substr(name.size() + 1);
        } else if (!option.value_name.empty() && !has_optional_value(option)) {
            if (++word == arguments.end()) {
                throw UsageError(fmt::format("{} needs a value after it", name));
            }
            value = *word;
        }
    }
    return given;
}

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
    GivenValues given = sort_arguments(arguments_, options_);
    for (const Option &option : options_) {
        try {
            std::ranges::for_each(given[&option], std::cref(option.handler));
        } catch (const UsageError &error) {
            throw UsageError(
                fmt::format("{}: {}", split_list(option.names, ',').front(), error.what()));
        }
    }
    if (given.contains(&help_option)) {
        throw HelpRequest{help_text(name_, summary_, options_)};
    }
    for (const Option &option : options_) {
        if (is_positional(option) && !option.names.starts_with('[') && given[&option].empty()) {
            throw UsageError(fmt::format("{} is required; see {} --help", option.names, name_));
        }
    }
    if (given.contains(nullptr)) {
        throw UsageError(fmt::format("'{}' belongs to no option; put quotes around text that has "
                                     "spaces, or see {} --help",
                                     given[nullptr].front(), name_));
    }
    for (const auto &action : actions_) {
        action();
    }
}

} // namespace backplane
