// Runs the programs in <libexecdir>/backplane, which keep their libraries out of the host.
#pragma once

#include <string>
#include <vector>

#include "command_line.hpp"

namespace backplane {

struct HelperResult {
    int status = 0;
    std::string output;
};

// Waits for the helper, which shares our standard error. Throws if it is missing or is killed.
HelperResult run_helper(const std::string &name, std::vector<std::string> arguments);

// Has a helper run the command in place of this process, which keeps its id and the name that it
// was called by. Throws, with the remedy, if the helper is missing.
[[noreturn]] void become_helper(const std::string &name, const CommandLine &line,
                                const char *remedy);

} // namespace backplane
