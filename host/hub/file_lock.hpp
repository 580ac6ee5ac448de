// The lock that huggingface_hub takes too, so that two downloads of one file wait for each other.
#pragma once

#include <filesystem>

namespace backplane::hub {

class FileLock {
public:
    explicit FileLock(const std::filesystem::path &path);
    ~FileLock();
    FileLock(const FileLock &) = delete;
    FileLock &operator=(const FileLock &) = delete;

private:
    int descriptor_;
};

} // namespace backplane::hub
