#include "file_lock.hpp"

#include <cerrno>
#include <system_error>

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "log.hpp"

namespace backplane::hub {

FileLock::FileLock(const std::filesystem::path &path)
    : descriptor_(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0664)) {
    if (descriptor_ < 0) {
        throw std::system_error(errno, std::generic_category(), "cannot create " + path.string());
    }
    // Any other failure means a file system without locks, which is no reason not to download.
    if (::flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        log_info("waiting for another download of the same file");
        ::flock(descriptor_, LOCK_EX);
    }
}

FileLock::~FileLock() {
    ::close(descriptor_);
}

} // namespace backplane::hub
