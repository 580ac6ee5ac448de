#include "console.hpp"

#include <cstdlib>

#include <fcntl.h>
#include <io.h>

#include "backplane/win32.hpp"

namespace backplane {
namespace {

// The console is the shell's too, and keeps its settings after we end.
HANDLE screen = INVALID_HANDLE_VALUE;
DWORD former_mode = 0;
UINT former_code_page = 0;

void restore_console() {
    SetConsoleOutputCP(former_code_page);
    SetConsoleMode(screen, former_mode);
}

void prepare_console() {
    screen = CreateFileW(L"CONOUT$", GENERIC_READ | GENERIC_WRITE,
                         FILE_SHARE_READ | FILE_SHARE_WRITE, nullptr, OPEN_EXISTING, 0, nullptr);
    if (!GetConsoleMode(screen, &former_mode)) {
        return;
    }
    former_code_page = GetConsoleOutputCP();
    SetConsoleOutputCP(CP_UTF8);
    SetConsoleMode(screen,
                   former_mode | ENABLE_PROCESSED_OUTPUT | ENABLE_VIRTUAL_TERMINAL_PROCESSING);
    std::atexit([] {
        std::fflush(nullptr);
        restore_console();
    });
    // Later handlers go first, so this one hears only of a Ctrl-C that ends the process.
    SetConsoleCtrlHandler(
        [](DWORD) -> BOOL {
            restore_console();
            return FALSE;
        },
        TRUE);
}

} // namespace

void prepare_program() {
    SetDllDirectoryW(L""); // also for what drivers load
    SetErrorMode(GetErrorMode() | SEM_FAILCRITICALERRORS | SEM_NOOPENFILEERRORBOX);
    for (std::FILE *stream : {stdin, stdout, stderr}) {
        _setmode(_fileno(stream), _O_BINARY);
    }
    std::setvbuf(stderr, nullptr, _IONBF, 0); // which is so only on a console
    if (is_terminal(stdout) || is_terminal(stderr)) {
        prepare_console();
    }
}

// _isatty takes NUL for one too.
bool is_terminal(std::FILE *stream) {
    DWORD mode = 0;
    return GetConsoleMode(reinterpret_cast<HANDLE>(_get_osfhandle(_fileno(stream))), &mode);
}

std::FILE *divert_standard_output() {
    std::fflush(stdout);
    const int copy = _dup(_fileno(stdout));
    std::FILE *former = copy < 0 ? nullptr : _fdopen(copy, "wb");
    if (former) {
        _dup2(_fileno(stderr), _fileno(stdout));
    }
    return former;
}

} // namespace backplane
