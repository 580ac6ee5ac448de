// Finds the command, and turns its outcome into a message and an exit status.
#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <system_error>

#include <fmt/core.h>

#include "commands.hpp"
#include "common_options.hpp"
#include "console.hpp"
#include "conventions.hpp"
#include "crash_trap.hpp"
#include "log.hpp"
#include "process.hpp"
#include "words.hpp"

namespace backplane {
namespace {

enum ExitStatus { done = 0, failed = 1, wrong_usage = 2 };

struct Command {
    std::string_view name;
    void (*run)(CommandLine &line);
    const char *summary;
};

constexpr Command commands[] = {
    {"run", run_command, "Continue a text"},
    {"chat", chat_command, "Talk with a model, in its chat template"},
    {"serve", serve_command,
     "Serve a page to chat in, and the APIs of OpenAI, Anthropic and Ollama"},
    {"embed", embed_command, "Turn texts into vectors, or rank them for a query"},
    {"bench", bench_command, "Measure the speed of prompts and of generation"},
    {"perplexity", perplexity_command, "Measure how well a model predicts a text"},
    {"inspect", inspect_command, "Show a model's format, metadata and tensors"},
    {"tokenize", tokenize_command, "Show the tokens of a text"},
    {"quantize", quantize_command, "Write a model as one GGUF file of a chosen type"},
    {"pull", pull_command, "Download a model from Hugging Face"},
    {"list", list_command, "List the models on this machine"},
    {"rm", rm_command, "Delete a model from this machine"},
    {"ps", ps_command, "Show the models that a server has loaded"},
    {"config", config_command, "Show the settings with their origins, or change one"},
    {"check-plugin", check_plugin_command, "Compare a plugin with the reference operations"},
    {"llama-options", llama_options_command, "Show what becomes of each of llama.cpp's options"},
    {"--list-devices", list_devices_command, "List the devices, and the plugins that gave none"},
    {"--version", version_command, "Print the release and the version of the plugin ABI"},
};

std::string overview(const std::string &program) {
    std::string text = fmt::format("Usage: {} COMMAND [OPTIONS]\n\n", program);
    for (const Command &command : commands) {
        text += fmt::format("  {:<16} {}\n", command.name, command.summary);
    }
    return text + fmt::format("\n`run` may be left out. `{} COMMAND --help` lists the options of a "
                              "command.\n",
                              program);
}

// Takes the command's name out of the arguments. It comes first, or after the options that every
// command takes; where there is none, the command is `run`.
std::string take_command_name(std::vector<std::string> &arguments) {
    for (size_t i = 0; i < arguments.size(); ++i) {
        std::string word = arguments[i];
        if (const size_t count = common_option_words(word); count != 0) {
            i += count - 1;
        } else {
            if (word.starts_with('-') && std::ranges::count(commands, word, &Command::name) == 0) {
                break;
            }
            arguments.erase(arguments.begin() + static_cast<ptrdiff_t>(i));
            return word;
        }
    }
    return "run";
}

const Command &find_command(const std::string &name) {
    if (name == "ls" || name == "show") { // as Ollama calls them
        return find_command(name == "ls" ? "list" : "inspect");
    }
    std::vector<std::string> names;
    for (const Command &command : commands) {
        if (command.name == name) {
            return command;
        }
        names.emplace_back(command.name);
    }
    const std::string nearest = nearest_word(name, names);
    throw UsageError(fmt::format("there is no command '{}'; {}", name,
                                 nearest.empty() ? "--help lists the commands"
                                                 : "did you mean " + nearest + "?"));
}

void dispatch(const std::string &program, std::vector<std::string> arguments) {
    if (arguments.front() == "--help" || arguments.front() == "-h") {
        fmt::print("{}", overview(program));
        return;
    }
    const Command &command = find_command(take_command_name(arguments));
    CommandLine line(fmt::format("{} {}", program, command.name), command.summary,
                     std::move(arguments));
    try {
        command.run(line);
    } catch (const HelpRequest &help) {
        fmt::print("{}", help.text);
    } catch (OtherCommand &other) {
        other.arguments.insert(other.arguments.begin(), other.name);
        dispatch(program, std::move(other.arguments));
    }
}

ExitStatus run(const std::string &program, std::vector<std::string> arguments) {
    try {
        if (arguments.empty()) {
            fmt::print(stderr, "{}", overview(program));
            return wrong_usage;
        }
        dispatch(program, std::move(arguments));
        if (std::fflush(results()) != 0 || std::ferror(results())) {
            throw std::system_error(errno, std::generic_category(), "cannot write the result");
        }
        return done;
    } catch (const UsageError &error) {
        log_error(error.what());
        return wrong_usage;
    } catch (const std::bad_alloc &) {
        log_error("out of memory; try a smaller model or context");
        return failed;
    } catch (const std::exception &error) {
        log_error(error.what());
        return failed;
    }
}

} // namespace

int run_program(int argc, char **argv) {
    prepare_program();

    // Packages install the program under another name, which its messages should use.
    const std::filesystem::path file = std::filesystem::path(argv[0]).filename();
    const std::string program = (file.extension() == program_suffix ? file.stem() : file).string();
    const ExitStatus status = run(program, {argv + 1, argv + argc});
    if (CrashTrap::has_sprung()) { // the destructors of a driver that has crashed must not run
        std::fflush(nullptr);
        std::_Exit(status);
    }
    return status;
}

} // namespace backplane
