#include "setting_places.hpp"

#include <algorithm>
#include <cctype>

#include "backplane/win32.hpp"

#include <aclapi.h>

namespace backplane {
namespace {

namespace fs = std::filesystem;

// A relative path is ignored, which keeps the working directory out.
fs::path own_folder(const Settings::Environment &environment, const std::string &variable) {
    const fs::path base = path_variable(environment, variable);
    return base.is_absolute() ? base / "backplane" : "";
}

bool is_us_or_administrator(PSID user) {
    struct {
        TOKEN_USER token;
        BYTE room_for_sid[SECURITY_MAX_SID_SIZE];
    } us{};
    DWORD size = 0;
    return IsWellKnownSid(user, WinBuiltinAdministratorsSid) ||
           IsWellKnownSid(user, WinLocalSystemSid) ||
           (GetTokenInformation(GetCurrentProcessToken(), TokenUser, &us, sizeof us, &size) &&
            EqualSid(user, us.token.User.Sid));
}

} // namespace

// The names of variables have no case here, and are looked up in capitals.
Settings::Environment process_environment() {
    Settings::Environment environment;
    win32::for_each_variable([&](std::string name, const std::string &value) {
        std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::toupper(c); });
        if (name.starts_with("BACKPLANE_") || name == "APPDATA" || name == "LOCALAPPDATA" ||
            name == "USERPROFILE") {
            environment.emplace(name, value);
        }
    });
    return environment;
}

fs::path home_directory(const Settings::Environment &environment) {
    return path_variable(environment, "USERPROFILE");
}

fs::path default_cache_directory(const Settings::Environment &environment) {
    return own_folder(environment, "LOCALAPPDATA");
}

fs::path user_settings_directory(const Settings::Environment &environment) {
    return own_folder(environment, "APPDATA");
}

std::FILE *open_settings_file(const fs::path &path) {
    return _wfopen(path.c_str(), L"rbN");
}

// Every user may make files under %ProgramData%.
bool is_planted(const fs::path &system_file) {
    PSID owner = nullptr;
    PSECURITY_DESCRIPTOR security = nullptr;
    if (GetNamedSecurityInfoW(system_file.c_str(), SE_FILE_OBJECT, OWNER_SECURITY_INFORMATION,
                              &owner, nullptr, nullptr, nullptr, &security) != ERROR_SUCCESS) {
        std::error_code ignored;
        return fs::exists(system_file, ignored); // its owner may be hiding
    }
    const bool is_trusted = owner && is_us_or_administrator(owner);
    LocalFree(security);
    return !is_trusted;
}

} // namespace backplane
