// Messages for people. They go to standard error, which leaves standard output to results.
#pragma once

#include <string_view>

namespace backplane {

void set_verbose(bool verbose);
bool is_verbose();

// Each writes one line, and may be called from any thread.
void log_error(std::string_view message);
void log_warning(std::string_view message);
void log_info(std::string_view message);
void log_verbose(std::string_view message); // only with --verbose

} // namespace backplane
