// The standard streams, and the terminal that may be behind them.
#pragma once

#include <cstdio>

namespace backplane {

// For our own programs, before all else. The streams then carry bytes unchanged, and a terminal
// shows them as UTF-8 and obeys escape sequences. No library is sought in the working directory.
void prepare_program();

bool is_terminal(std::FILE *stream);

// Returns a new stream to where `stdout` led, which from now on leads to standard error. Null, and
// no change, if standard output is closed.
std::FILE *divert_standard_output();

} // namespace backplane
