#include "log.hpp"

#include <atomic>
#include <cstdio>
#include <string>

namespace backplane {
namespace {

std::atomic<bool> verbose_output = false;

// One write keeps the lines of different threads apart. It must not throw: plugins log through it.
void write_line(std::string_view prefix, std::string_view message) {
    const std::string line = std::string(prefix).append(message).append("\n");
    std::fwrite(line.data(), 1, line.size(), stderr);
}

} // namespace

void set_verbose(bool verbose) {
    verbose_output = verbose;
}

bool is_verbose() {
    return verbose_output;
}

void log_error(std::string_view message) {
    write_line("error: ", message);
}

void log_warning(std::string_view message) {
    write_line("warning: ", message);
}

void log_info(std::string_view message) {
    write_line("", message);
}

void log_verbose(std::string_view message) {
    if (is_verbose()) {
        write_line("", message);
    }
}

} // namespace backplane
