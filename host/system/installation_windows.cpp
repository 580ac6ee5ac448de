#include "installation.hpp"

#include "backplane/win32.hpp"

namespace backplane {
namespace {

namespace fs = std::filesystem;

// Windows has a variable for each of these folders, and keeps them at the top of its own drive.
fs::path system_folder(const wchar_t *variable, const wchar_t *usual_name) {
    const wchar_t *value = _wgetenv(variable);
    return value && fs::path(value).is_absolute()
               ? value
               : win32::system_directory().root_path() / usual_name;
}

} // namespace

fs::path own_file() {
    const fs::path name = win32::file_at(reinterpret_cast<const void *>(&own_file));
    const win32::Handle file = win32::owned(
        CreateFileW(name.c_str(), 0, win32::share_all, nullptr, OPEN_EXISTING, 0, nullptr));
    std::wstring real(win32::longest_path, L'\0');
    real.resize(GetFinalPathNameByHandleW(file.get(), real.data(), win32::longest_path, 0));

    // A file on a share keeps the drive letter that it was reached by.
    constexpr std::wstring_view mark = LR"(\\?\)";
    const bool has_drive = real.starts_with(mark) && real.find(L':') == mark.size() + 1;
    return has_drive ? fs::path(real.substr(mark.size())) : name;
}

fs::path standard_prefix() {
    return system_folder(L"ProgramFiles", L"Program Files") / "Backplane";
}

fs::path third_party_plugin_directory() {
    return standard_prefix() / "plugins";
}

fs::path system_settings_directory() {
    return system_folder(L"ProgramData", L"ProgramData") / "backplane";
}

} // namespace backplane
