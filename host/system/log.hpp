// Messages for people. They go to standard error, which leaves standard output to results.
#pragma once

#include <functional>
#include <string_view>

namespace backplane {

enum class LogLevel { error, warning, info, verbose };

// Takes the place of standard error, for a program that embeds us. It hears one message at a time,
// without a prefix or a line break, and must not throw. An empty sink gives standard error back.
using LogSink = std::function<void(LogLevel level, std::string_view message)>;
void set_log_sink(LogSink sink);
bool has_log_sink();

// What happens to a message without a sink.
void write_to_standard_error(LogLevel level, std::string_view message);

void set_verbose(bool verbose);
bool is_verbose();

// Each writes one line, and may be called from any thread.
void log_error(std::string_view message);
void log_warning(std::string_view message);
void log_info(std::string_view message);
void log_verbose(std::string_view message); // only with --verbose

} // namespace backplane
