#include "command_line.hpp"

#include <algorithm>
#include <cstdlib>

#include <fmt/format.h>

#include "words.hpp"

namespace backplane {
namespace {

using Option = CommandLine::Option;

bool is_positional(const Option &option) {
    return !option.names.starts_with('-');
}

bool has_attached_value(const Option &option) {
    return option.value_name.starts_with("[=");
}

bool has_switch_value(const Option &option) {
    return option.value_name.starts_with("[on|off");
}

std::string first_name(const Option &option) {
    return option.names.substr(0, option.names.find(','));
}

const Option help_option{"-h,--help,--usage"};

// One letter tells -np from -n and --top-k from --top-p, so only a slip within a long word is
// taken for one, or a wrong number of dashes.
bool is_misspelling(const std::string &given, const std::string &name) {
    constexpr size_t least_letters = 4;
    const std::vector<std::string> typed = split_list(given, '-');
    const std::vector<std::string> meant = split_list(name, '-');
    return std::ranges::equal(typed, meant,
                              [](const std::string &a, const std::string &b) {
                                  return a == b || (std::min(a.size(), b.size()) >= least_letters &&
                                                    !nearest_word(a, {&b, 1}).empty());
                              }) &&
           (name.starts_with("--") || (typed == meant && name.size() > 2));
}

std::string unknown_option(const std::string &given, const std::vector<Option> &options) {
    std::vector<std::string> candidates;
    for (const Option &option : options) {
        for (const std::string &name : split_list(option.names, ',')) {
            if (!option.help.empty() && !is_positional(option) && is_misspelling(given, name)) {
                candidates.push_back(name);
            }
        }
    }
    const std::string nearest = nearest_word(given, candidates);
    return fmt::format("there is no option {}; {}", given,
                       nearest.empty() ? "--help lists the options"
                                       : "did you mean " + nearest + "?");
}

void call_handler(const Option &option, const std::string &origin, const std::string &value,
                  std::vector<std::string> &mistakes) {
    try {
        option.handler(value);
    } catch (const UsageError &error) {
        mistakes.push_back(fmt::format("{}: {}", origin, error.what()));
    }
}

bool has_name(const Option &option, const std::string &name) {
    const std::string_view names = option.names;
    for (size_t at = names.find(name); at != std::string::npos; at = names.find(name, at + 1)) {
        const size_t end = at + name.size();
        if ((at == 0 || names[at - 1] == ',') && (end == names.size() || names[end] == ',')) {
            return name.find(',') == std::string::npos;
        }
    }
    return false;
}

std::string help_text(const std::string &name, const std::string &summary,
                      const std::vector<Option> &options) {
    std::string usage = name;
    std::string table;
    for (const Option &option : options) {
        if (option.help.empty()) {
            continue;
        }
        std::string label = fmt::to_string(fmt::join(split_list(option.names, ','), ", "));
        if (is_positional(option)) {
            usage += " " + label;
        } else {
            label += (has_attached_value(option) ? "" : " ") + option.value_name;
        }
        // The manual pages and the completions are made from this table, by its two spaces.
        table += fmt::format("  {:<29}  {}\n", label, option.help);
    }
    return fmt::format("{}.\n\nUsage: {} [OPTIONS]\n\n{}", summary, usage, table);
}

} // namespace

std::optional<bool> CommandLine::parse_switch(const std::string &text) {
    const std::string word = lower_case(text);
    if (word == "on" || word == "true" || word == "1" || word == "enabled") {
        return true;
    }
    if (word == "off" || word == "false" || word == "0" || word == "disabled") {
        return false;
    }
    return std::nullopt;
}

Option *CommandLine::find(const std::string &name) {
    const auto found = std::ranges::find_if(
        options_, [&](const Option &option) { return !name.empty() && has_name(option, name); });
    return found == options_.end() ? nullptr : &*found;
}

bool CommandLine::has(const std::string &name) {
    const Option *option = find(name);
    return option && sorted().values.contains(option);
}

// The word after an option is its value whatever it looks like, so `-p -hf` is a prompt.
const CommandLine::SortedArguments &CommandLine::sorted() {
    if (sorted_) {
        return *sorted_;
    }
    auto &values = (sorted_ = SortedArguments{})->values;
    std::vector<std::string> &mistakes = sorted_->mistakes;
    const auto add_positional = [&](const std::string &word) {
        const auto next = std::ranges::find_if(options_, [&](const Option &option) {
            return is_positional(option) && !values.contains(&option);
        });
        values[next == options_.end() ? nullptr : &*next].push_back(word);
    };
    const auto is_option = [](const std::string &word) {
        return word.size() >= 2 && word.starts_with('-');
    };
    for (auto word = arguments_.begin(); word != arguments_.end(); ++word) {
        if (*word == "--") {
            std::for_each(word + 1, arguments_.end(), add_positional);
            break;
        }
        if (!is_option(*word)) {
            add_positional(*word);
            continue;
        }
        const std::string typed = word->substr(0, word->find('='));
        std::string name = typed;
        std::ranges::replace(name, '_', '-');
        const Option *option = has_name(help_option, name) ? &help_option : find(name);
        const std::string *next = word + 1 == arguments_.end() ? nullptr : &word[1];
        if (!option) {
            mistakes.push_back(unknown_option(typed, options_));
            // Its value is no second mistake, even if that is a negative number.
            word += next && (!is_option(*next) || next->find_first_of("0123456789.") == 1) ? 1 : 0;
            continue;
        }
        if (const Option *undone = find(option->opposite)) {
            values.erase(undone);
        }
        std::string value;
        if (typed != *word) {
            if (option->value_name.empty()) {
                mistakes.push_back(fmt::format("{} takes no value; leave out the '='", typed));
            }
            value = word->substr(typed.size() + 1);
        } else if (has_switch_value(*option)) {
            value =
                next && (parse_switch(*next) || *next == "auto" || *next == "-1") ? *++word : "";
        } else if (!option->value_name.empty() && !has_attached_value(*option)) {
            if (!next) {
                mistakes.push_back(fmt::format("{} needs a value after it", typed));
                continue;
            }
            value = *++word;
        }
        values[option].push_back(std::move(value));
    }
    return *sorted_;
}

// A variable that is empty counts as unset, as containers pass those that have no value. One that
// holds a key does not, or a mistake would leave a server open.
void CommandLine::handle_variables(const Option &option, std::vector<std::string> &mistakes) {
    for (const std::string &variable : option.variables) {
        const bool is_negated = variable.starts_with('!');
        const std::string name = variable.substr(is_negated ? 1 : 0);
        const char *value = std::getenv(name.c_str());
        if (!value || (*value == '\0' && name.find("API_KEY") == std::string::npos)) {
            continue;
        }
        if (!option.value_name.empty()) {
            call_handler(option, name, value, mistakes);
        } else if (const std::optional<bool> is_on = parse_switch(value); !is_on) {
            mistakes.push_back(fmt::format("{}: '{}' is not on or off", name, value));
        } else if (*is_on != is_negated) {
            call_handler(option, name, "", mistakes);
        }
        return;
    }
}

void CommandLine::refuse_stray_word(const std::string &word) const {
    throw UsageError(fmt::format(
        "'{}' belongs to no option; put quotes around text that has spaces, or see {} --help", word,
        name_));
}

void CommandLine::parse() {
    const auto &given = sorted().values;
    std::vector<std::string> mistakes = sorted().mistakes;
    if (mistakes.empty() && given.contains(&help_option)) {
        throw HelpRequest{help_text(name_, summary_, options_)};
    }
    for (const Option &option : options_) {
        if (given.contains(&option)) {
            for (const std::string &value : given.at(&option)) {
                call_handler(option, first_name(option), value, mistakes);
            }
        } else if (!option.variables.empty() && !has(option.opposite)) {
            handle_variables(option, mistakes);
        }
    }
    if (!mistakes.empty()) {
        throw UsageError(fmt::to_string(fmt::join(mistakes, "\n       ")));
    }
    for (const Option &option : options_) {
        if (is_positional(option) && !option.names.starts_with('[') && !given.contains(&option)) {
            throw UsageError(fmt::format("{} is required; see {} --help", option.names, name_));
        }
    }
    if (given.contains(nullptr)) {
        refuse_stray_word(given.at(nullptr).front());
    }
    for (const auto &action : actions_) {
        action();
    }
}

} // namespace backplane
