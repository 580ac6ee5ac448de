#include "helper_program.hpp"

#include <array>
#include <cerrno>
#include <system_error>

#include <fcntl.h>
#include <fmt/core.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "installation.hpp"

namespace backplane {
namespace {

std::vector<char *> argument_pointers(char *program, std::vector<std::string> &arguments) {
    std::vector<char *> argv = {program};
    for (std::string &argument : arguments) {
        argv.push_back(argument.data());
    }
    argv.push_back(nullptr);
    return argv;
}

std::runtime_error cannot_run(const std::string &path, int error, const char *remedy) {
    return std::runtime_error(
        fmt::format("cannot run {}: {}; {}", path, std::generic_category().message(error), remedy));
}

std::string read_to_end(int descriptor) {
    std::string text;
    std::array<char, 4096> piece{};
    for (;;) {
        const ssize_t count = ::read(descriptor, piece.data(), piece.size());
        if (count > 0) {
            text.append(piece.data(), static_cast<size_t>(count));
        } else if (count == 0 || errno != EINTR) {
            return text;
        }
    }
}

} // namespace

HelperResult run_helper(const std::string &name, std::vector<std::string> arguments) {
    std::string path = helper_path(name).string();
    const std::vector<char *> argv = argument_pointers(path.data(), arguments);

    std::array<int, 2> pipe_ends{};
    if (::pipe2(pipe_ends.data(), O_CLOEXEC) != 0) {
        throw std::system_error(errno, std::generic_category(), "cannot run " + path);
    }
    const auto [read_end, write_end] = pipe_ends;
    posix_spawn_file_actions_t actions;
    ::posix_spawn_file_actions_init(&actions);
    ::posix_spawn_file_actions_adddup2(&actions, write_end, STDOUT_FILENO);
    pid_t child = 0;
    const int error = ::posix_spawn(&child, path.c_str(), &actions, nullptr, argv.data(), environ);
    ::posix_spawn_file_actions_destroy(&actions);
    ::close(write_end);
    std::string output = read_to_end(read_end);
    ::close(read_end);
    if (error != 0) {
        throw cannot_run(path, error, "install or build it with backplane");
    }

    int status = 0;
    while (::waitpid(child, &status, 0) < 0 && errno == EINTR) {
    }
    if (WIFSIGNALED(status)) {
        throw std::runtime_error(fmt::format("{} was ended by signal {}", path, WTERMSIG(status)));
    }
    return {WEXITSTATUS(status), std::move(output)};
}

void become_helper(const std::string &name, const CommandLine &line, const char *remedy) {
    std::vector<std::string> arguments = line.arguments();
    arguments.insert(arguments.begin(), line.command());
    const std::string path = helper_path(name).string();
    ::execv(path.c_str(), argument_pointers(program_invocation_name, arguments).data());
    throw cannot_run(path, errno, remedy);
}

} // namespace backplane
