// Changes to the whole process. Only our own programs make them, since a library must leave the
// program that embeds it alone.
#pragma once

#include <cstdio>

namespace backplane {

// Returns the program's standard output, where a command that loads plugins prints its results.
std::FILE *results();

// Makes `stdout` lead to standard error, so that what plugins and drivers print stays out of the
// results. Call it before any plugin loads or thread starts. Later calls do nothing.
void reserve_standard_output();

// A command that ends within milliseconds calls this before it starts threads. Setting up a heap
// for each thread would cost it more than their waiting for one.
void share_one_heap();

} // namespace backplane
