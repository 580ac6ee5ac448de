// The text of a setting's value, by its type.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "setting_table.hpp"

namespace backplane {

// What a path that is not absolute starts from. Either may be empty, and then changes nothing.
struct PathBases {
    std::filesystem::path home; // for ~/
    std::filesystem::path folder;
};

// The one spelling of a value: "true" for "Yes", "a,b" for "a, b". None if it has another type.
std::optional<std::string> normal_text(SettingType type, std::string_view text,
                                       const PathBases &bases);

// Completes "give ...".
std::string expected_text(SettingType type);

// What stands between the entries of a list, or 0 for a type that is none.
char list_separator(SettingType type);

// The type that a plugin's key is taken to have, where it is given a list.
SettingType plugin_list_type(std::string_view key);

std::optional<uint32_t> parse_count(std::string_view text);
std::optional<double> parse_seconds(std::string_view text);

} // namespace backplane
