#include "process_watch.hpp"

#include <malloc.h>
#include <unistd.h>

#include <fstream>

namespace backplane::check {

// A sanitizer's allocator holds on to what is freed, and only glibc's tells what is in use.
ProcessMemory process_memory() {
#if defined(__GLIBC__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
    malloc_trim(0);
    int64_t size = 0;
    int64_t resident = 0;
    int64_t of_files = 0;
    std::ifstream("/proc/self/statm") >> size >> resident >> of_files;
    const struct mallinfo2 heap = mallinfo2();
    return {static_cast<int64_t>(heap.uordblks + heap.hblkhd),
            (resident - of_files) * sysconf(_SC_PAGESIZE)};
#else
    return {};
#endif
}

int copy_descriptor(int from, int to) {
    return to < 0 ? dup(from) : dup2(from, to);
}

void close_descriptor(int descriptor) {
    close(descriptor);
}

std::FILE *open_scratch_file() {
    return std::tmpfile();
}

} // namespace backplane::check
