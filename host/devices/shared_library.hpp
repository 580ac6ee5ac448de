// Wraps the operating system's dynamic loader.
#pragma once

#include <filesystem>
#include <stdexcept>
#include <string>
#include <vector>

namespace backplane {

// Reports the loader's own refusal, as opposed to what a library's constructor may throw.
class LoaderError : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

// Stays loaded unless it is told to unload: a driver's threads may run until the process ends.
class SharedLibrary {
public:
    // Keeps the library's symbols to itself. Throws LoaderError.
    explicit SharedLibrary(const std::filesystem::path &path);

    // Returns null if there is no such symbol.
    void *symbol(const char *name) const;

    void unload();

private:
    void *handle_;
};

// Returns the files of all the libraries in this process.
std::vector<std::string> loaded_libraries();

// Returns whether an address lies in any of this process's memory.
bool is_mapped(const void *address);

// Returns the running program, with symbolic links resolved.
std::filesystem::path executable_path();

} // namespace backplane
