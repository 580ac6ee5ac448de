#include "setting_table.hpp"

namespace backplane {
namespace {

using enum SettingType;

// docs/settings.md has a row for each.
constexpr SettingDefinition definitions[] = {
    {"cache_dir", path, "", "Where compiled shaders and the like are kept"},
    {"offline", boolean, "false", "Forbid downloads; models already in the cache still load"},

    {"plugins.extra_path", paths, "", "More directories to look for plugins in"},
    {"plugins.path", paths, "", "Directories to look for plugins in, instead of the built-in ones"},

    {"stream_from", count, "0",
     "From this many tokens in a step, a GPU also computes the CPU's layers; 0 is automatic"},
    {"threads", count, "0", "CPU threads; 0 follows the affinity mask and the cgroup quota"},
};

} // namespace

SettingTable setting_table() {
    return definitions;
}

const SettingDefinition *find_definition(std::string_view key, SettingTable table) {
    for (const SettingDefinition &definition : table) {
        if (key == definition.key || (definition.former_key && key == definition.former_key)) {
            return &definition;
        }
    }
    return nullptr;
}

} // namespace backplane
