// Reads settings in TOML, and changes one of them without disturbing the rest of the text.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "setting_table.hpp"

namespace backplane {

struct FileSetting {
    std::string key;                                 // with its tables: "plugins.path"
    std::string text;                                // a string's contents, anything else as TOML
    std::optional<std::vector<std::string>> entries; // of an array
    uint32_t line = 0;
};

// As UTF-8, which a file in UTF-16 becomes too. Throws std::system_error if it cannot be read.
std::string read_settings_text(const std::filesystem::path &path);

// Each throws for text that is not TOML, with `path`, the line and the cause.
std::vector<FileSetting> parse_settings(std::string_view text, const std::filesystem::path &path);

// `value` is TOML, from toml_value.
std::string with_setting(std::string text, const std::filesystem::path &path,
                         const std::string &key, const std::string &value);

// The same text, if it does not set the key.
std::string without_setting(std::string text, const std::filesystem::path &path,
                            const std::string &key);

// How a file spells a value. Without a definition, what reads as a number or a boolean is one.
std::string toml_value(const SettingDefinition *definition, const std::string &text);

} // namespace backplane
