#include "setting_table.hpp"

namespace backplane {
namespace {

using enum SettingType;

// docs/settings.md has a row for each.
constexpr SettingDefinition definitions[] = {
    {"cache_dir", path, "", "Where compiled shaders and the like are kept"},
    {"offline", boolean, "false", "Forbid downloads; models already in the cache still load"},

    {"cluster.timeout", seconds, "30", "How long a rank may be silent before its job is ended"},

    {"devices.gpu_only", boolean, "false", "Without --device, fail if there is no usable GPU"},
    {"devices.order", words, "", "Ids or plugins to prefer, and the order to use them in"},

    {"plugins.disable", words, "", "Plugins to leave alone, by name"},
    {"plugins.extra_path", paths, "", "More directories to look for plugins in"},
    {"plugins.path", paths, "", "Directories to look for plugins in, instead of the built-in ones"},
    {"plugins.probe", boolean, "true", "Try each plugin in a child process before loading it"},
    {"plugins.timeout", seconds, "20", "How long a plugin may take to find its devices"},
    {"plugins.verify", boolean, "true", "Have each device compute a known answer before its use"},

    {"server.allowed_hosts", words, "",
     "Host names that a keyless server on the loopback answers to, besides its own"},

    {"speculation.enabled", boolean, "true",
     "Draft tokens from repetitions in the text, where that pays"},
    {"speculation.exact", boolean, "true", "Draft only on devices where it cannot change a result"},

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
