// Keeps what plugins and drivers print apart from a command's results. For our own programs: a
// library leaves the streams of its host alone.
#pragma once

#include <cstdio>

namespace backplane {

// Where a command that loads plugins prints its results: the program's standard output.
std::FILE *results();

// From now on, only results() leads there, and `stdout` leads to standard error. Call it before
// the first plugin loads and before any thread starts. Later calls do nothing.
void reserve_standard_output();

} // namespace backplane
