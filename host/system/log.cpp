#include "log.hpp"

#include <atomic>
#include <cstdio>
#include <mutex>
#include <string>

#include "console.hpp"

namespace backplane {
namespace {

std::atomic<bool> verbose_output = false;

// Recursive, since a sink may call back into the library.
std::recursive_mutex sink_mutex;
LogSink current_sink;

// It must not throw: plugins log through it.
void write_line(LogLevel level, std::string_view message) {
    const std::lock_guard lock(sink_mutex);
    const LogSink sink = current_sink ? current_sink : write_to_standard_error;
    sink(level, message);
}

} // namespace

void write_to_standard_error(LogLevel level, std::string_view message) {
    std::string line = level == LogLevel::error     ? "error: "
                       : level == LogLevel::warning ? "warning: "
                                                    : "";
    // A message may quote a model's file. One write keeps our lines apart from those of helpers.
    line.append(escape_controls(message)).append("\n");
    std::fwrite(line.data(), 1, line.size(), stderr);
}

void set_log_sink(LogSink sink) {
    const std::lock_guard lock(sink_mutex);
    current_sink = std::move(sink);
}

bool has_log_sink() {
    const std::lock_guard lock(sink_mutex);
    return static_cast<bool>(current_sink);
}

void set_verbose(bool verbose) {
    verbose_output = verbose;
}

bool is_verbose() {
    return verbose_output;
}

void log_error(std::string_view message) {
    write_line(LogLevel::error, message);
}

void log_warning(std::string_view message) {
    write_line(LogLevel::warning, message);
}

void log_info(std::string_view message) {
    write_line(LogLevel::info, message);
}

void log_verbose(std::string_view message) {
    if (is_verbose()) {
        write_line(LogLevel::verbose, message);
    }
}

} // namespace backplane
