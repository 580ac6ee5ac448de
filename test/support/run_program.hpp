// Runs a program as a user would, and keeps what it prints.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace backplane::test {

struct RunOptions {
    // Added to this process's environment, from which every BACKPLANE_* variable is left out.
    std::map<std::string, std::string> environment;
    std::vector<std::string> launcher; // such as {"qemu-x86_64", "-cpu", "Nehalem"}
    std::filesystem::path working_directory;
    std::string input;
};

struct RunResult {
    int status = 0; // 128 + the signal's number, if one ended it
    std::string out;
    std::string err;
};

RunResult run_program(const std::vector<std::string> &command, const RunOptions &options = {});

// As a shell would.
RunResult run_command_line(const std::string &line);

// Runs the `host` of this build.
RunResult run_host(std::vector<std::string> arguments, const RunOptions &options = {});

// Whether a program of this name is on the PATH.
bool has_program(const std::string &name);

} // namespace backplane::test
