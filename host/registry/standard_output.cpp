#include "standard_output.hpp"

#include <fcntl.h>
#include <unistd.h>

namespace backplane {
namespace {

std::FILE *reserved = nullptr;

} // namespace

std::FILE *results() {
    return reserved ? reserved : stdout;
}

void reserve_standard_output() {
    if (!reserved) {
        std::fflush(stdout);
        reserved = fdopen(fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1), "w");
        if (reserved) {
            dup2(STDERR_FILENO, STDOUT_FILENO);
        }
    }
}

} // namespace backplane
