#include "console.hpp"

#include <fcntl.h>
#include <unistd.h>

namespace backplane {

void prepare_program() {} // every process starts that way

bool is_terminal(std::FILE *stream) {
    return isatty(fileno(stream)) != 0;
}

std::FILE *divert_standard_output() {
    std::fflush(stdout);
    std::FILE *former = fdopen(fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1), "w");
    if (former) {
        dup2(STDERR_FILENO, STDOUT_FILENO);
    }
    return former;
}

} // namespace backplane
