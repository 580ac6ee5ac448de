#include "system_state.hpp"

#include "backplane/win32.hpp"

#include <winternl.h>

namespace backplane {

std::string machine_name_on_network() {
    wchar_t name[MAX_COMPUTERNAME_LENGTH + 1] = {};
    DWORD length = std::size(name);
    GetComputerNameW(name, &length);
    return win32::to_utf8(name);
}

// Returns the time of the boot. Setting the clock moves it, which only costs a probe.
std::string boot_id() {
    SYSTEM_TIMEOFDAY_INFORMATION times{};
    return NtQuerySystemInformation(SystemTimeOfDayInformation, &times, sizeof times, nullptr) == 0
               ? std::to_string(times.BootTime.QuadPart)
               : "";
}

std::string file_stamp(const std::filesystem::path &path) {
    const win32::Handle file =
        win32::owned(CreateFileW(path.c_str(), FILE_READ_ATTRIBUTES, win32::share_all, nullptr,
                                 OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, nullptr));
    BY_HANDLE_FILE_INFORMATION identity{};
    FILE_BASIC_INFO times{};
    GetFileInformationByHandle(file.get(), &identity);
    GetFileInformationByHandleEx(file.get(), FileBasicInfo, &times, sizeof times);

    std::string stamp;
    for (const DWORD number :
         {identity.dwVolumeSerialNumber, identity.nFileIndexHigh, identity.nFileIndexLow,
          identity.nFileSizeHigh, identity.nFileSizeLow}) {
        stamp += std::to_string(number) + " ";
    }
    return stamp + std::to_string(times.ChangeTime.QuadPart) + "\n";
}

std::string environment_text() {
    std::string text;
    win32::for_each_variable([&](const std::string &name, const std::string &value) {
        text += name + "=" + value + "\n";
    });
    return text;
}

std::string search_path_stamps() {
    const std::filesystem::path system = win32::system_directory();
    return file_stamp(system) + file_stamp(system / "DriverStore" / "FileRepository");
}

std::vector<KernelCard> kernel_cards(const std::filesystem::path & /*root*/) {
    return {};
}

std::error_code access_error(const std::filesystem::path & /*node*/) {
    return std::make_error_code(std::errc::no_such_device);
}

} // namespace backplane
