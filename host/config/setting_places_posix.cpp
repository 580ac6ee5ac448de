#include "setting_places.hpp"

#include <cstdlib>

#include <unistd.h>

namespace backplane {
namespace {

namespace fs = std::filesystem;

// The XDG specification has a relative path ignored, which keeps the working directory out.
fs::path own_folder(const Settings::Environment &environment, const std::string &variable,
                    const char *under_home) {
    fs::path base = path_variable(environment, variable);
    if (!base.is_absolute()) {
        base = home_directory(environment) / under_home;
    }
    return base.is_absolute() ? base / "backplane" : "";
}

} // namespace

Settings::Environment process_environment() {
    Settings::Environment environment;
    for (char **variable = environ; variable && *variable; ++variable) {
        const std::string_view entry = *variable;
        const std::string name(entry.substr(0, entry.find('=')));
        if (name.starts_with("BACKPLANE_") || name.starts_with("XDG_") || name == "HOME") {
            if (const char *value = secure_getenv(name.c_str())) {
                environment.emplace(name, value);
            }
        }
    }
    return environment;
}

fs::path home_directory(const Settings::Environment &environment) {
    return path_variable(environment, "HOME");
}

fs::path default_cache_directory(const Settings::Environment &environment) {
    return own_folder(environment, "XDG_CACHE_HOME", ".cache");
}

fs::path user_settings_directory(const Settings::Environment &environment) {
    return own_folder(environment, "XDG_CONFIG_HOME", ".config");
}

std::FILE *open_settings_file(const fs::path &path) {
    return std::fopen(path.c_str(), "rbe");
}

bool is_planted(const fs::path & /*system_file*/) {
    return false; // only the administrator can add to the system's directory
}

} // namespace backplane
