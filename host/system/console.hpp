// The standard streams, and the terminal that may be behind them.
#pragma once

#include <cstdio>
#include <string>
#include <string_view>

namespace backplane {

// For our own programs, before all else. The streams then carry bytes unchanged, and a terminal
// shows them as UTF-8 and obeys escape sequences. No library is sought in the working directory.
void prepare_program();

bool is_terminal(std::FILE *stream);

// Returns the text in a form that a terminal only displays. Line feeds and tabs stay, and carriage
// returns go. Every other control character, and every byte that is not UTF-8, is spelled as \x1b.
std::string escape_controls(std::string_view text);

// Writes and flushes text that may come from a model. A terminal gets it with its controls escaped,
// and a pipe or a file gets it unchanged. Returns false if it could not be written.
bool write_text(std::FILE *stream, std::string_view text);

// Returns a new stream to where `stdout` led, which from now on leads to standard error. Null, and
// no change, if standard output is closed.
std::FILE *divert_standard_output();

} // namespace backplane
