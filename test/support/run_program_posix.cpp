#include "run_program.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "test_files.hpp"

namespace backplane::test {
namespace {

std::vector<std::string> environment_with(const std::map<std::string, std::string> &additions) {
    std::vector<std::string> entries;
    for (char **variable = environ; *variable; ++variable) {
        const std::string entry = *variable;
        if (!entry.starts_with("BACKPLANE_") &&
            !additions.contains(entry.substr(0, entry.find('=')))) {
            entries.push_back(entry);
        }
    }
    for (const auto &[name, value] : additions) {
        entries.emplace_back(name).append("=").append(value);
    }
    return entries;
}

std::vector<char *> null_terminated(std::vector<std::string> &strings) {
    std::vector<char *> pointers(strings.size() + 1);
    for (size_t i = 0; i < strings.size(); ++i) {
        pointers[i] = strings[i].data();
    }
    return pointers;
}

} // namespace

RunResult run_program(const std::vector<std::string> &command, const RunOptions &options) {
    std::vector<std::string> words = options.launcher;
    words.insert(words.end(), command.begin(), command.end());

    // Files, unlike pipes, never fill up and stall the child.
    const TemporaryDirectory capture;
    const std::filesystem::path in = capture / "in";
    const std::filesystem::path out = capture / "out";
    const std::filesystem::path err = capture / "err";
    write_file(in, options.input);

    // The settings, the cache and the cards of whoever runs the tests play no part.
    std::map<std::string, std::string> additions = options.environment;
    for (const char *name : {"XDG_CONFIG_HOME", "XDG_CACHE_HOME", "BACKPLANE_SYSROOT"}) {
        additions.emplace(name, capture.path());
    }
    std::vector<std::string> environment = environment_with(additions);

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, in.c_str(), O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, out.c_str(), O_WRONLY | O_CREAT,
                                     0600);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, err.c_str(), O_WRONLY | O_CREAT,
                                     0600);
    if (!options.working_directory.empty()) {
        posix_spawn_file_actions_addchdir_np(&actions, options.working_directory.c_str());
    }
    pid_t child = 0;
    const int error =
        posix_spawnp(&child, words.front().c_str(), &actions, nullptr,
                     null_terminated(words).data(), null_terminated(environment).data());
    posix_spawn_file_actions_destroy(&actions);
    if (error != 0) {
        throw std::system_error(error, std::generic_category(), "cannot run " + words.front());
    }

    int status = 0;
    while (waitpid(child, &status, 0) < 0) {
        if (errno != EINTR) {
            throw std::system_error(errno, std::generic_category(), "lost " + words.front());
        }
    }
    return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), read_file(out),
            read_file(err)};
}

RunResult run_command_line(const std::string &line) {
    return run_program({"sh", "-c", line});
}

bool has_program(const std::string &name) {
    return run_program({"sh", "-c", "command -v \"$0\"", name}).status == 0;
}

} // namespace backplane::test
