// Defines the host's own settings, and how a value of each type is written.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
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

// Finds a setting by its key or its former key. Returns null if there is none.
const SettingDefinition *find_definition(std::string_view key,
                                         SettingTable table = setting_table());

// A relative path starts from one of these. Either may be empty, and then changes nothing.
struct PathBases {
    std::filesystem::path home; // for ~/
    std::filesystem::path folder;
};

// Returns the one spelling of a value: "true" for "Yes", "a,b" for "a, b". Returns nothing for a
// value of another type.
std::optional<std::string> normal_text(SettingType type, std::string_view text,
                                       const PathBases &bases);

// Completes "give ...".
std::string expected_text(SettingType type);

// Returns what stands between the entries of a list, or 0 for a type that is none.
char list_separator(SettingType type);

// Returns the type that a plugin's key is taken to have, where it is given a list.
SettingType plugin_list_type(std::string_view key);

std::optional<uint32_t> parse_count(std::string_view text);
std::optional<double> parse_seconds(std::string_view text);

} // namespace backplane
