#include "run_program.hpp"

#include <mutex>

#include "backplane/win32.hpp"
#include "child_process.hpp"
#include "test_files.hpp"

namespace backplane::test {
namespace {

std::wstring environment_block(std::map<std::string, std::string> variables) {
    win32::for_each_variable([&](const std::string &name, const std::string &value) {
        if (!name.starts_with("BACKPLANE_")) {
            variables.emplace(name, value);
        }
    });
    std::string block;
    for (const auto &[name, value] : variables) {
        block += name + "=" + value + '\0';
    }
    return win32::to_utf16(block);
}

win32::Handle open_for_child(const Path &path, DWORD access) {
    SECURITY_ATTRIBUTES inherited{.nLength = sizeof inherited, .bInheritHandle = TRUE};
    return win32::owned(
        CreateFileW(path.c_str(), access, win32::share_all, &inherited, OPEN_ALWAYS, 0, nullptr));
}

// One at a time, or a child would inherit the files of another.
win32::Handle start(const std::string &line, const RunOptions &options, const Path &capture) {
    static std::mutex mutex;
    const std::lock_guard lock(mutex);

    // The settings and the cache of whoever runs the tests play no part.
    std::map<std::string, std::string> additions = options.environment;
    additions.emplace("APPDATA", capture / "roaming");
    additions.emplace("LOCALAPPDATA", capture / "local");
    additions.emplace("ProgramData", capture / "system");
    std::wstring environment = environment_block(additions);

    const win32::Handle in = open_for_child(capture / "in", GENERIC_READ);
    const win32::Handle out = open_for_child(capture / "out", GENERIC_WRITE);
    const win32::Handle err = open_for_child(capture / "err", GENERIC_WRITE);
    STARTUPINFOW startup{.cb = sizeof startup,
                         .dwFlags = STARTF_USESTDHANDLES,
                         .hStdInput = in.get(),
                         .hStdOutput = out.get(),
                         .hStdError = err.get()};
    PROCESS_INFORMATION started{};
    const std::filesystem::path &folder = options.working_directory;
    if (!CreateProcessW(nullptr, win32::to_utf16(line).data(), nullptr, nullptr, TRUE,
                        CREATE_UNICODE_ENVIRONMENT | DETACHED_PROCESS, environment.data(),
                        folder.empty() ? nullptr : folder.c_str(), &startup, &started)) {
        const std::error_code error = win32::last_error();
        throw std::system_error(error, "cannot run " + line);
    }
    CloseHandle(started.hThread);
    return win32::Handle(started.hProcess);
}

RunResult run_line(const std::string &line, const RunOptions &options) {
    const TemporaryDirectory capture;
    write_file(capture / "in", options.input);
    const win32::Handle child = start(line, options, capture.path());
    DWORD status = 0;
    WaitForSingleObject(child.get(), INFINITE);
    GetExitCodeProcess(child.get(), &status);
    return {static_cast<int>(status), read_file(capture / "out"), read_file(capture / "err")};
}

} // namespace

RunResult run_program(const std::vector<std::string> &command, const RunOptions &options) {
    std::string line;
    for (const std::vector<std::string> &words : {options.launcher, command}) {
        for (const std::string &word : words) {
            line += (line.empty() ? "" : " ") + shell_word(word);
        }
    }
    return run_line(line, options);
}

RunResult run_command_line(const std::string &line) {
    return run_line(line, {});
}

bool has_program(const std::string &name) {
    return SearchPathW(nullptr, win32::to_utf16(name).c_str(), L".exe", 0, nullptr, nullptr) != 0;
}

} // namespace backplane::test
