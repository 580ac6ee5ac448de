// Says where settings come from: the files, and the variables of the environment.
#pragma once

#include <cstdio>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "settings.hpp"

namespace backplane {

inline constexpr const char *site_variable = "BACKPLANE_SITE_CONFIG";

// Returns the variables that concern settings. A program that runs with more rights than its user,
// as a setuid one does, has none.
Settings::Environment process_environment();

// Returns a key's variable, such as BACKPLANE_PLUGINS_EXTRA_PATH for plugins.extra_path.
std::string variable_name(std::string_view key);

// Each is empty if the environment does not say.
std::filesystem::path path_variable(const Settings::Environment &environment,
                                    const std::string &name);
std::filesystem::path home_directory(const Settings::Environment &environment);
std::filesystem::path default_cache_directory(const Settings::Environment &environment);
std::filesystem::path user_settings_directory(const Settings::Environment &environment);
std::filesystem::path site_settings_file(const Settings::Environment &environment);
std::filesystem::path user_settings_file(const Settings::Environment &environment);

struct SettingsFile {
    std::filesystem::path path; // it need not exist
    Setting::Layer layer;
};

// Returns the files in the order in which they are read.
std::vector<SettingsFile> settings_files(const Settings::Environment &environment,
                                         const std::filesystem::path &system_directory);

// Opens the file to read its bytes. Returns null, with errno set, if that fails.
std::FILE *open_settings_file(const std::filesystem::path &path);

// Returns whether another ordinary user has put the file there. Settings name plugins, and so can
// run code.
bool is_planted(const std::filesystem::path &system_file);

} // namespace backplane
