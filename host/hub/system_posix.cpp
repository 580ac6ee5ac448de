#include "system.hpp"

#include <cerrno>
#include <chrono>
#include <system_error>
#include <thread>

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

namespace backplane::hub {

std::string change_stamp(const std::filesystem::path &file) {
    using namespace std::chrono;
    struct stat status{};
    if (::stat(file.c_str(), &status) != 0) {
        throw std::system_error(errno, std::generic_category(), "cannot read " + file.string());
    }
    const auto since_epoch = [](timespec time) {
        return seconds(time.tv_sec) + nanoseconds(time.tv_nsec);
    };
    // The kernel's clock for files ticks as seldom as every 10 ms, and a write within the tick of
    // the last change would leave the times as they are.
    constexpr milliseconds tick(11);
    if (abs(system_clock::now().time_since_epoch() - since_epoch(status.st_ctim)) < tick) {
        std::this_thread::sleep_for(tick);
    }
    return fmt::format("{}-{}-{}", status.st_size, since_epoch(status.st_mtim).count(),
                       since_epoch(status.st_ctim).count());
}

void sync_to_disk(const std::filesystem::path &file) {
    const int descriptor = ::open(file.c_str(), O_WRONLY | O_CLOEXEC);
    const int error = descriptor < 0 || ::fsync(descriptor) != 0 ? errno : 0;
    if (descriptor >= 0) {
        ::close(descriptor);
    }
    // EINVAL comes from a file system that has no such operation.
    if (error != 0 && error != EINVAL) {
        throw std::system_error(error, std::generic_category(), "cannot write " + file.string());
    }
}

void exit_when_output_closes() {
    std::thread([] {
        // With no event asked for, poll returns only for an error, such as a pipe without readers.
        pollfd output{.fd = STDOUT_FILENO, .events = 0, .revents = 0};
        while (::poll(&output, 1, -1) < 0 && errno == EINTR) {
        }
        if ((output.revents & (POLLERR | POLLHUP)) != 0) {
            ::_exit(1);
        }
    }).detach();
}

} // namespace backplane::hub
