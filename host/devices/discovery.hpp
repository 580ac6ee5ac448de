// Where plugins are looked for.
#pragma once

#include <filesystem>
#include <vector>

#include "settings.hpp"

namespace backplane {

// `given` (from --plugin-dir), else plugins.path, else the built-in directories; then
// plugins.extra_path. The working directory is there only if one of those says so.
std::vector<std::filesystem::path> plugin_directories(const Settings &settings,
                                                      std::vector<std::filesystem::path> given);

// `given`, then every *.so (or *.dll) of each directory in the order of their names. A file that
// can be reached by several paths is there once.
std::vector<std::filesystem::path>
plugin_files(const std::vector<std::filesystem::path> &given,
             const std::vector<std::filesystem::path> &directories);

} // namespace backplane
