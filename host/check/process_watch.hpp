// Watches what a plugin does to the process that it runs in.
#pragma once

#include <cstdint>
#include <cstdio>

namespace backplane::check {

// In bytes. Both are 0 where they cannot be measured, as under a sanitizer.
struct ProcessMemory {
    int64_t allocated = 0; // on the heap, whether or not it has been touched
    int64_t resident = 0;  // apart from files
};

ProcessMemory process_memory();

// Makes the descriptor `to` lead where `from` does, or returns a new one if `to` is -1.
int copy_descriptor(int from, int to = -1);

void close_descriptor(int descriptor);

// Returns a file that is deleted when it is closed, or null.
std::FILE *open_scratch_file();

} // namespace backplane::check
