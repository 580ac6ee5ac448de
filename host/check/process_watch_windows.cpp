#include "process_watch.hpp"

#include <io.h>

#include <filesystem>

#include "backplane/win32.hpp"

namespace backplane::check {

// The heap of Windows gives no sums, and keeps much of what is freed.
ProcessMemory process_memory() {
    return {};
}

int copy_descriptor(int from, int to) {
    return to < 0 ? _dup(from) : _dup2(from, to);
}

void close_descriptor(int descriptor) {
    _close(descriptor);
}

// tmpfile would want to write to the root of the drive.
std::FILE *open_scratch_file() {
    const std::filesystem::path path = std::filesystem::temp_directory_path() /
                                       ("backplane-check-" + std::to_string(GetCurrentProcessId()));
    return _wfopen(path.c_str(), L"w+bD");
}

} // namespace backplane::check
