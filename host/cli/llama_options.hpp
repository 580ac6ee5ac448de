// Every option of llama.cpp's llama-server, llama-cli and llama-completion, with what becomes of it
// here. The table drives the parser, `backplane llama-options`, and the manual's page.
#pragma once

#include <span>

#include "command_line.hpp"

namespace backplane {

struct LlamaOption {
    const char *names;
    const char *value_name = "";
    const char *variable = ""; // follows LLAMA_ARG_
    const char *harmless = ""; // the values of a refused option that turn it off, between bars
    const char *undoes = "";   // the flag whose opposite this is, and whose variable it shares
};

struct LlamaOptionGroup {
    enum class Fate {
        honoured, // A command declares it, and gets its other names and its variable from here.
        accepted, // It only tunes what we do by ourselves.
        refused,  // It would change the result in a way that we lack.
    };

    Fate fate;
    const char *commands; // that take these options, between commas
    const char *note;     // of a refusal: the cause, and what to use instead
    std::vector<LlamaOption> options;
};

std::span<const LlamaOptionGroup> llama_option_table();

// Completes a command's options from the table. Call it when it has declared its own.
void add_llama_options(CommandLine &line);

// Returns the name of an argument that only `chat` honours, or "" if there is none.
std::string find_chat_option(CommandLine &line);

} // namespace backplane
