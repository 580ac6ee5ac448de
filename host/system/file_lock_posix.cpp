#include "file_lock.hpp"

#include <cerrno>
#include <system_error>

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "log.hpp"

namespace backplane {

FileLock::FileLock(const std::filesystem::path &path, const std::string &rival) {
    const int mode = std::filesystem::is_directory(path) ? O_RDONLY : O_RDWR | O_CREAT;
    descriptor_ = ::open(path.c_str(), mode | O_CLOEXEC, 0664);
    if (descriptor_ < 0) {
        throw std::system_error(errno, std::generic_category(), "cannot open " + path.string());
    }
    // Any other failure means a file system without locks, which is no reason to stop.
    if (::flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        log_info("waiting for " + rival);
        ::flock(descriptor_, LOCK_EX);
    }
}

FileLock::~FileLock() {
    ::close(descriptor_);
}

} // namespace backplane
