// The arguments of one command. A command declares its options, calls parse, and goes to work:
//
//     uint32_t layers = 0;
//     line.option("-ngl,--gpu-layers", "N", layers, "Layers to put on GPUs");
//     line.parse();
#pragma once

#include <charconv>
#include <cmath>
#include <concepts>
#include <functional>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace backplane {

// The user asked for something that makes no sense: exit status 2.
class UsageError : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

// parse throws this for --help.
struct HelpRequest {
    std::string text;
};

// A command throws this to have another run in its place.
struct OtherCommand {
    std::string name;
    std::vector<std::string> arguments;
};

class CommandLine {
public:
    // Receives each value of an option. A UsageError that it throws gets the option's name.
    using Handler = std::function<void(const std::string &value)>;

    struct Option {
        std::string names; // "-m,--model"; without a dash, a positional argument

        // This is empty for a flag. A value written "[=FILE]" can only follow an equals sign, and
        // one written "[on|off]" is the next word only if that is a switch's value. Either is empty
        // when it is left out.
        std::string value_name;

        std::string help; // without it, --help leaves the option out
        Handler handler;

        // The first of these variables that is set gives the value, unless the option is among the
        // arguments. A flag's must say "on", or "off" if its name comes after a "!".
        std::vector<std::string> variables{};

        std::string opposite{}; // names an option that this one undoes, and is undone by
    };

    CommandLine(std::string name, std::string summary, std::vector<std::string> arguments)
        : name_(std::move(name)), summary_(std::move(summary)), arguments_(std::move(arguments)) {}

    std::string command() const { return name_.substr(name_.rfind(' ') + 1); }
    const std::vector<std::string> &arguments() const { return arguments_; }

    void add(Option option) { options_.push_back(std::move(option)); }

    // Returns the option that has this name, or null. It is valid until the next is added.
    Option *find(const std::string &name);

    // Returns whether the arguments hold this option. All options must have been declared.
    bool has(const std::string &name);

    void flag(const char *names, bool &target, const char *help) {
        add({names, "", help, [&target](const std::string &) { target = true; }});
    }

    // `target` is a number, a string or a path, or an optional or a vector of those. It keeps its
    // value unless the option is given. A vector collects every value, and others take the last.
    template <typename Target>
    void option(const char *names, const char *value_name, Target &target, const char *help) {
        add({names, value_name, help, [&target](const std::string &text) { store(text, target); }});
    }

    // The argument must be given, unless its name is in brackets: "[KEY]".
    template <typename Target>
    void positional(const char *name, Target &target, const char *help) {
        option(name, name, target, help);
    }

    // Runs at the end of parse, for a group of options that must see all its values together.
    void when_parsed(std::function<void()> action) { actions_.push_back(std::move(action)); }

    // Calls the handlers in the order in which the options were declared. A UsageError has a line
    // for each mistake.
    void parse();

    [[noreturn]] void refuse_stray_word(const std::string &word) const;

    // Lets a handler read a value as `option` would.
    template <typename Target>
    static Target parse_value(const std::string &text) {
        Target target{};
        store(text, target);
        return target;
    }

    // Returns what a word such as "on", "true" or "0" says, or nothing for any other.
    static std::optional<bool> parse_switch(const std::string &text);

private:
    // The words that belong to no option are under null.
    struct SortedArguments {
        std::map<const Option *, std::vector<std::string>> values;
        std::vector<std::string> mistakes;
    };

    const SortedArguments &sorted();
    void handle_variables(const Option &option, std::vector<std::string> &mistakes);

    template <typename Target>
    static void store(const std::string &text, Target &target) {
        if constexpr (std::is_arithmetic_v<Target>) {
            const char *end = text.data() + text.size();
            const auto [stop, error] = std::from_chars(text.data(), end, target);
            if (error == std::errc::result_out_of_range) {
                throw UsageError("'" + text + "' is out of range");
            }
            if (error != std::errc() || stop != end || !std::isfinite(target)) {
                throw UsageError("'" + text + "' is not " + number_name<Target>());
            }
        } else {
            target = text;
        }
    }

    template <typename Element>
    static void store(const std::string &text, std::optional<Element> &target) {
        store(text, target.emplace());
    }

    template <typename Element>
    static void store(const std::string &text, std::vector<Element> &target) {
        store(text, target.emplace_back());
    }

    template <typename Number>
    static const char *number_name() {
        if (std::floating_point<Number>) {
            return "a number";
        }
        return std::signed_integral<Number> ? "a whole number" : "a whole number, 0 or more";
    }

    std::string name_;
    std::string summary_;
    std::vector<std::string> arguments_;
    std::vector<Option> options_;
    std::vector<std::function<void()>> actions_;
    std::optional<SortedArguments> sorted_;
};

} // namespace backplane
