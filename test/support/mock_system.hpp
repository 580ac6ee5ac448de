// What the mocks of plugins and drivers need of the operating system.
#pragma once

#include <csignal>
#include <cstdlib>
#include <filesystem>

#include <unistd.h>

#ifdef _WIN32
#include "backplane/win32.hpp"
#else
#include <dlfcn.h>
#endif

namespace backplane::test {

#ifdef _WIN32

using win32::file_at;

inline void *symbol_of(const std::filesystem::path &library, const char *name) {
    const HMODULE module = LoadLibraryW(std::filesystem::absolute(library).c_str());
    return module ? reinterpret_cast<void *>(GetProcAddress(module, name)) : nullptr;
}

inline void crash() {
    volatile int *volatile nowhere = nullptr;
    *nowhere = 0;
}

// Returns the id of a process that never ends by itself.
inline int start_idle_process() {
    STARTUPINFOW startup{.cb = sizeof startup};
    PROCESS_INFORMATION started{};
    CreateProcessW(win32::module_file(nullptr).c_str(), nullptr, nullptr, nullptr, FALSE,
                   CREATE_SUSPENDED | DETACHED_PROCESS, nullptr, nullptr, &startup, &started);
    return static_cast<int>(started.dwProcessId);
}

#else

inline std::filesystem::path file_at(const void *address) {
    Dl_info found{};
    dladdr(address, &found);
    return found.dli_fname;
}

inline void *symbol_of(const std::filesystem::path &library, const char *name) {
    void *handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
    return handle ? dlsym(handle, name) : nullptr;
}

// Sanitizers would otherwise turn the signal into an exit status.
inline void crash() {
    std::signal(SIGSEGV, SIG_DFL);
    std::raise(SIGSEGV);
}

inline int start_idle_process() {
    const int id = fork();
    while (id == 0) {
        pause();
    }
    return id;
}

#endif

} // namespace backplane::test
