// What lets one test run on both Linux and Windows.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace backplane::test {

#ifdef _WIN32
inline constexpr bool is_windows = true;

// A path that passes for a string, as every path does on Linux.
class Path : public std::filesystem::path {
public:
    Path() = default;
    Path(std::filesystem::path other) : path(std::move(other.make_preferred())) {}
    Path(const std::string &text) : Path(path(text)) {}
    Path(const char *text) : Path(path(text)) {}

    operator std::string() const { return string(); }
    Path parent_path() const { return path::parent_path(); }
    Path filename() const { return path::filename(); }

    template <class Name>
    Path operator/(const Name &name) const {
        return path(*this) /= name;
    }
};
#else
inline constexpr bool is_windows = false;

using Path = std::filesystem::path;
#endif

inline constexpr const char *settings_variable = is_windows ? "APPDATA" : "XDG_CONFIG_HOME";
inline constexpr const char *cache_variable = is_windows ? "LOCALAPPDATA" : "XDG_CACHE_HOME";

// How a crash at a bad address is reported.
inline constexpr const char *bad_address = is_windows ? "an access violation" : "SIGSEGV";

// Tests write names as Linux has them. On Windows, ".so" becomes ".dll" and "bin/host" gets ".exe".
std::string native_name(std::string_view text);

// Likewise, "/a:/b" becomes "C:/a;C:/b".
std::string native_paths(std::string_view text);

// A symbolic link. Windows, where that takes a privilege, gets a copy.
void link_file(const std::filesystem::path &target, const std::filesystem::path &link);

void set_variable(const std::string &name, const std::string &value);

Path make_temporary_directory();

} // namespace backplane::test
