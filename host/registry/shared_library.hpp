// The operating system's dynamic loader.
#pragma once

#include <filesystem>

namespace backplane {

// Stays loaded unless it is told to unload: a driver's threads may run until the process ends.
class SharedLibrary {
public:
    // Keeps the library's symbols to itself. Throws with the loader's reason.
    explicit SharedLibrary(const std::filesystem::path &path);

    // Null if there is none.
    void *symbol(const char *name) const;

    void unload();

private:
    void *handle_;
};

// The running program, with symbolic links resolved.
std::filesystem::path executable_path();

} // namespace backplane
