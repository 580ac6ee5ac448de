// <windows.h>, and what each file that calls it needs: UTF-8, error messages and owned handles.
#pragma once

#ifndef NOMINMAX
#define NOMINMAX
#endif
#ifndef WIN32_LEAN_AND_MEAN
#define WIN32_LEAN_AND_MEAN
#endif
#include <windows.h>

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <system_error>

namespace backplane::win32 {

inline std::wstring to_utf16(std::string_view text) {
    std::wstring wide(text.size(), L'\0');
    wide.resize(MultiByteToWideChar(CP_UTF8, 0, text.data(), static_cast<int>(text.size()),
                                    wide.data(), static_cast<int>(wide.size())));
    return wide;
}

inline std::string to_utf8(std::wstring_view wide) {
    std::string text(3 * wide.size(), '\0');
    text.resize(WideCharToMultiByte(CP_UTF8, 0, wide.data(), static_cast<int>(wide.size()),
                                    text.data(), static_cast<int>(text.size()), nullptr, nullptr));
    return text;
}

// Windows' own message, in the user's language, as part of a sentence.
inline std::string error_text(DWORD code = GetLastError()) {
    wchar_t wide[1024];
    const DWORD length = FormatMessageW(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS |
                                            FORMAT_MESSAGE_MAX_WIDTH_MASK,
                                        nullptr, code, 0, wide, std::size(wide), nullptr);
    std::string text = to_utf8({wide, length});
    text.erase(text.find_last_not_of(". \r\n") + 1);
    if (const size_t gap = text.find("%1"); gap != std::string::npos) {
        text.replace(gap, 2, "the file");
    }
    return (text.empty() ? "" : text + " ") + "(Windows error " + std::to_string(code) + ")";
}

// With that message. std::system_category's is in the program's code page, which need not be UTF-8.
inline std::error_code last_error(DWORD code = GetLastError()) {
    static const struct : std::error_category {
        const char *name() const noexcept override { return "windows"; }
        std::string message(int value) const override { return error_text(value); }
        std::error_condition default_error_condition(int value) const noexcept override {
            return std::system_category().default_error_condition(value);
        }
    } category;
    return {static_cast<int>(code), category};
}

// Throws the last error unless a call has succeeded.
inline void require(bool succeeded) {
    if (!succeeded) {
        throw std::system_error(last_error());
    }
}

struct HandleCloser {
    void operator()(HANDLE handle) const { CloseHandle(handle); }
};

using Handle = std::unique_ptr<void, HandleCloser>;

// Empty for either of the values by which calls say that they have failed.
inline Handle owned(HANDLE handle) {
    return Handle(handle == INVALID_HANDLE_VALUE ? nullptr : handle);
}

inline constexpr DWORD share_all = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
inline constexpr DWORD longest_path = 32768;

// Of the program, for null.
inline std::filesystem::path module_file(HMODULE module) {
    std::wstring name(longest_path, L'\0');
    name.resize(GetModuleFileNameW(module, name.data(), longest_path));
    return name;
}

// The program or library that holds this address.
inline std::filesystem::path file_at(const void *address) {
    HMODULE module = nullptr;
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS |
                           GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
                       static_cast<const wchar_t *>(address), &module);
    return module_file(module);
}

inline std::filesystem::path system_directory() {
    wchar_t name[MAX_PATH];
    return std::wstring_view(name, GetSystemDirectoryW(name, MAX_PATH));
}

// Calls visit(name, value) for each variable of the environment.
template <class Visit>
void for_each_variable(Visit visit) {
    const std::unique_ptr<wchar_t, decltype(&FreeEnvironmentStringsW)> block(
        GetEnvironmentStringsW(), FreeEnvironmentStringsW);
    for (const wchar_t *next = block.get(); next && *next; next += wcslen(next) + 1) {
        const std::string entry = to_utf8(next);
        // Those without a name hold the working directories of drives.
        if (const size_t equals = entry.find('='); equals != 0 && equals != std::string::npos) {
            visit(entry.substr(0, equals), entry.substr(equals + 1));
        }
    }
}

} // namespace backplane::win32
