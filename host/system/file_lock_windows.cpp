#include "file_lock.hpp"

#include "backplane/win32.hpp"
#include "log.hpp"

namespace backplane {

FileLock::FileLock(const std::filesystem::path &path, const std::string &rival) {
    // A directory cannot be locked, so a hidden file in it stands for it.
    const bool is_directory = std::filesystem::is_directory(path);
    const std::filesystem::path name = is_directory ? path / ".lock" : path;
    const HANDLE file =
        CreateFileW(name.c_str(), GENERIC_READ | GENERIC_WRITE, win32::share_all, nullptr,
                    OPEN_ALWAYS, is_directory ? FILE_ATTRIBUTE_HIDDEN : 0, nullptr);
    if (file == INVALID_HANDLE_VALUE) {
        const std::error_code error = win32::last_error();
        throw std::system_error(error, "cannot open " + name.string());
    }
    descriptor_ = HandleToLong(file);

    const auto lock = [&](DWORD flags) {
        OVERLAPPED start{};
        return LockFileEx(file, LOCKFILE_EXCLUSIVE_LOCK | flags, 0, 1, 0, &start);
    };
    // Any other failure means a file system without locks, which is no reason to stop.
    if (!lock(LOCKFILE_FAIL_IMMEDIATELY) && GetLastError() == ERROR_LOCK_VIOLATION) {
        log_info("waiting for " + rival);
        lock(0);
    }
}

FileLock::~FileLock() {
    UnlockFile(LongToHandle(descriptor_), 0, 0, 1, 0);
    CloseHandle(LongToHandle(descriptor_));
}

} // namespace backplane
