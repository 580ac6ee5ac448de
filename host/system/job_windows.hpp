// Starts a program inside a job object, which ends it and all that it has started once our handle
// closes, however we end.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "backplane/win32.hpp"

namespace backplane {

// The child inherits these alone. Any may be null, and two may be the same.
struct StandardHandles {
    HANDLE input;
    HANDLE output;
    HANDLE error;
};

struct Job {
    // `words` is the command line, which starts with the name that the program is called by.
    // `flags` go to CreateProcess. Throws std::system_error.
    Job(const std::filesystem::path &program, const std::vector<std::string> &words,
        StandardHandles handles, DWORD flags);

    win32::Handle job;
    win32::Handle process;
};

} // namespace backplane
