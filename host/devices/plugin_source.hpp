// Finds the plugins, whose code is in files or in the program itself.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "backplane/plugin.h"
#include "settings.hpp"

namespace backplane {

struct PluginSource {
    std::filesystem::path path;        // for a plugin that is linked in, only its name
    bp_plugin_reg_fn *entry = nullptr; // only for such a one

    // Stands in until the plugin gives its own. Builds of one plugin are called NAME.LABEL.so, so
    // that they are known for what they are even if they never get that far.
    std::string name() const {
        const std::string file = path.filename().string();
        return file.substr(0, file.find('.', 1));
    }
};

// Returns the backends that a static build holds. Any other build has none.
std::vector<PluginSource> linked_plugins();

// Returns `given` (from --plugin-dir), else plugins.path, else the built-in directories; then
// plugins.extra_path. The working directory is there only if one of those says so.
std::vector<std::filesystem::path> plugin_directories(const Settings &settings,
                                                      std::vector<std::filesystem::path> given);

// Returns `given`, then every *.so (or *.dll) of each directory in the order of their names. A file
// that can be reached by several paths is there once.
std::vector<std::filesystem::path>
plugin_files(const std::vector<std::filesystem::path> &given,
             const std::vector<std::filesystem::path> &directories);

} // namespace backplane
