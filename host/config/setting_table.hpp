// The host's own settings.
#pragma once

#include <span>
#include <string_view>

namespace backplane {

enum class SettingType {
    boolean,
    count,
    seconds,
    text,
    words, // separated by commas
    path,
    paths, // separated by colons
};

struct SettingDefinition {
    const char *key;
    SettingType type;
    const char *default_text;
    const char *meaning;              // for `config show --verbose` and the manual
    const char *former_key = nullptr; // a name that it had in an earlier release
};

using SettingTable = std::span<const SettingDefinition>;

SettingTable setting_table();

// By its key or its former key. Null if there is none.
const SettingDefinition *find_definition(std::string_view key,
                                         SettingTable table = setting_table());

} // namespace backplane
