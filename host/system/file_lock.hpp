// Makes processes that change the same thing wait for each other. huggingface_hub takes this lock
// too.
#pragma once

#include <filesystem>
#include <string>

namespace backplane {

class FileLock {
public:
    // `path` is a directory, or a file that is made if need be. `rival` completes "waiting for
    // ...".
    FileLock(const std::filesystem::path &path, const std::string &rival);
    ~FileLock();
    FileLock(const FileLock &) = delete;
    FileLock &operator=(const FileLock &) = delete;

private:
    int descriptor_; // on Windows a handle, of which only 32 bits count
};

} // namespace backplane
