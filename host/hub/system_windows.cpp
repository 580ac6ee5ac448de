#include "system.hpp"

#include <cstdlib>

#include <fmt/core.h>

#include "backplane/win32.hpp"

namespace backplane::hub {
namespace {

win32::Handle open_file(const std::filesystem::path &file, DWORD access) {
    return win32::owned(
        CreateFileW(file.c_str(), access, win32::share_all, nullptr, OPEN_EXISTING, 0, nullptr));
}

} // namespace

std::string change_stamp(const std::filesystem::path &file) {
    const win32::Handle handle = open_file(file, FILE_READ_ATTRIBUTES);
    FILE_BASIC_INFO times{};
    LARGE_INTEGER size{};
    if (!handle || !GetFileSizeEx(handle.get(), &size) ||
        !GetFileInformationByHandleEx(handle.get(), FileBasicInfo, &times, sizeof times)) {
        const std::error_code error = win32::last_error();
        throw std::system_error(error, "cannot read " + file.string());
    }
    // The clock for files ticks as seldom as every 16 ms, and a write within the tick of the last
    // change would leave the times as they are. They count in units of 100 ns.
    constexpr int64_t tick_milliseconds = 17;
    FILETIME now{};
    GetSystemTimeAsFileTime(&now);
    const int64_t age =
        (int64_t{now.dwHighDateTime} << 32 | now.dwLowDateTime) - times.ChangeTime.QuadPart;
    if (std::abs(age) < tick_milliseconds * 10'000) {
        Sleep(tick_milliseconds);
    }
    return fmt::format("{}-{}-{}", size.QuadPart, times.LastWriteTime.QuadPart,
                       times.ChangeTime.QuadPart);
}

void sync_to_disk(const std::filesystem::path &file) {
    const win32::Handle handle = open_file(file, GENERIC_WRITE);
    // ERROR_INVALID_FUNCTION comes from a file system that has no such operation.
    if ((!handle || !FlushFileBuffers(handle.get())) && GetLastError() != ERROR_INVALID_FUNCTION) {
        const std::error_code error = win32::last_error();
        throw std::system_error(error, "cannot write " + file.string());
    }
}

// The host starts this helper in a job object, which ends it with the host.
void exit_when_output_closes() {}

} // namespace backplane::hub
