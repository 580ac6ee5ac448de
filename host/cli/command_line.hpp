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

class CommandLine {
public:
    // Receives each value of an option. A UsageError that it throws gets the option's name.
    using Handler = std::function<void(const std::string &value)>;

    struct Option {
        std::string names;      // "-m,--model"; without a dash, a positional argument
        std::string value_name; // empty for a flag
        std::string help;
        Handler handler;
    };

    CommandLine(std::string name, std::string summary, std::vector<std::string> arguments)
        : name_(std::move(name)), summary_(std::move(summary)), arguments_(std::move(arguments)) {}

    std::string command() const { return name_.substr(name_.rfind(' ') + 1); }
    const std::vector<std::string> &arguments() const { return arguments_; }

    void add(Option option) { options_.push_back(std::move(option)); }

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

    // Calls the handlers in the order in which the options were declared.
    void parse() const;

    // Lets a handler read a value as `option` would.
    template <typename Target>
    static Target parse_value(const std::string &text) {
        Target target{};
        store(text, target);
        return target;
    }

private:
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
};

} // namespace backplane
