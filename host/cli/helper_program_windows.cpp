#include "helper_program.hpp"

#include <array>
#include <cstdlib>
#include <stdexcept>

#include <fmt/core.h>

#include "installation.hpp"
#include "job_windows.hpp"

namespace backplane {
namespace {

// The helper shares our console, and is called by our name.
Job start_helper(const std::string &name, std::vector<std::string> arguments, HANDLE output,
                 const char *remedy) {
    const std::filesystem::path path = helper_path(name);
    arguments.insert(arguments.begin(), win32::module_file(nullptr).string());
    try {
        return {path,
                arguments,
                {GetStdHandle(STD_INPUT_HANDLE), output, GetStdHandle(STD_ERROR_HANDLE)},
                0};
    } catch (const std::system_error &error) {
        throw std::runtime_error(
            fmt::format("cannot run {}: {}; {}", path.string(), error.code().message(), remedy));
    }
}

int exit_status_of(const Job &helper) {
    DWORD status = EXIT_FAILURE;
    WaitForSingleObject(helper.process.get(), INFINITE);
    GetExitCodeProcess(helper.process.get(), &status);
    return static_cast<int>(status);
}

} // namespace

HelperResult run_helper(const std::string &name, std::vector<std::string> arguments) {
    HANDLE ends[2] = {};
    win32::require(CreatePipe(&ends[0], &ends[1], nullptr, 0));
    const win32::Handle read_end(ends[0]);
    win32::Handle write_end(ends[1]);
    const Job helper = start_helper(name, std::move(arguments), write_end.get(),
                                    "install or build it with backplane");
    write_end.reset();

    std::string output;
    std::array<char, 4096> piece{};
    for (DWORD count = 0; ReadFile(read_end.get(), piece.data(), piece.size(), &count, nullptr);) {
        output.append(piece.data(), count);
    }
    return {exit_status_of(helper), std::move(output)};
}

// Windows cannot replace a process, so this one waits for the helper and ends with its status.
void become_helper(const std::string &name, const CommandLine &line, const char *remedy) {
    if (name == "cluster") {
        throw std::runtime_error("--cluster is not built for Windows; use the build for Linux");
    }
    std::vector<std::string> arguments = line.arguments();
    arguments.insert(arguments.begin(), line.command());
    const Job helper =
        start_helper(name, std::move(arguments), GetStdHandle(STD_OUTPUT_HANDLE), remedy);
    // The helper hears Ctrl-C too, and our end would cut its own short.
    SetConsoleCtrlHandler([](DWORD) -> BOOL { return TRUE; }, TRUE);
    std::exit(exit_status_of(helper));
}

} // namespace backplane
