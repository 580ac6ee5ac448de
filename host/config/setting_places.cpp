#include "setting_places.hpp"

#include <algorithm>
#include <cctype>

namespace backplane {
namespace {

namespace fs = std::filesystem;

// Editors' backups and package managers' leftovers have other endings, or start with a dot.
std::vector<fs::path> drop_in_files(const fs::path &directory) {
    std::vector<fs::path> files;
    std::error_code ignored;
    for (const fs::path &file : fs::directory_iterator(directory, ignored)) {
        if (file.extension() == ".toml" && !file.filename().string().starts_with('.')) {
            files.push_back(file);
        }
    }
    std::ranges::sort(files);
    return files;
}

} // namespace

fs::path path_variable(const Settings::Environment &environment, const std::string &name) {
    const auto found = environment.find(name);
    return found == environment.end() ? "" : found->second;
}

std::string variable_name(std::string_view key) {
    std::string name = "BACKPLANE_";
    for (const unsigned char c : key) {
        name += std::isalnum(c) ? static_cast<char>(std::toupper(c)) : '_';
    }
    return name;
}

fs::path site_settings_file(const Settings::Environment &environment) {
    const fs::path file = path_variable(environment, site_variable);
    return file.empty() ? file : fs::absolute(file);
}

fs::path user_settings_file(const Settings::Environment &environment) {
    const fs::path folder = user_settings_directory(environment);
    return folder.empty() ? folder : folder / "config.toml";
}

std::vector<SettingsFile> settings_files(const Settings::Environment &environment,
                                         const fs::path &system_directory) {
    using Layer = Setting::Layer;
    std::vector<SettingsFile> files = {{system_directory / "config.toml", Layer::system}};
    for (const fs::path &file : drop_in_files(system_directory / "config.d")) {
        files.push_back({file, Layer::system});
    }
    files.push_back({site_settings_file(environment), Layer::site});
    files.push_back({user_settings_file(environment), Layer::user});
    std::erase_if(files, [](const SettingsFile &file) { return file.path.empty(); });
    return files;
}

} // namespace backplane
