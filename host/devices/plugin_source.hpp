// Where a plugin's code is: in a file, or in the program itself.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "backplane/plugin.h"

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

// The backends that a static build holds. Any other build has none.
std::vector<PluginSource> linked_plugins();

} // namespace backplane
