// Preloaded into `host`, it makes files behave as the variables of the environment say.
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdlib>

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace {

int number_in(const char *variable) {
    const char *text = std::getenv(variable);
    return text ? std::atoi(text) : 0;
}

} // namespace

// As on a network share.
extern "C" ssize_t pread(int descriptor, void *buffer, size_t size, off_t offset) {
    usleep(1000 * number_in("SHIM_READ_MILLISECONDS"));
    return syscall(SYS_pread64, descriptor, buffer, size, offset);
}

// The signal comes when the output has been begun.
extern "C" ssize_t pwrite(int descriptor, const void *buffer, size_t size, off_t offset) {
    const ssize_t written = syscall(SYS_pwrite64, descriptor, buffer, size, offset);
    if (const int signal = number_in("SHIM_SIGNAL")) {
        std::raise(signal);
    }
    return written;
}

// As on a file system whose files must all have names.
extern "C" int open(const char *path, int flags, ...) {
    const bool is_nameless = (flags & O_TMPFILE) == O_TMPFILE;
    if (is_nameless && number_in("SHIM_NEEDS_NAMES") != 0) {
        errno = EOPNOTSUPP;
        return -1;
    }
    va_list arguments;
    va_start(arguments, flags);
    const mode_t mode = is_nameless || (flags & O_CREAT) != 0 ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    return openat(AT_FDCWD, path, flags, mode);
}
