// The options that every command takes.
#pragma once

#include <string_view>

#include "command_line.hpp"
#include "registry.hpp"
#include "settings.hpp"

namespace backplane {

// Returns how many arguments the option takes up that begins with this word, or 0 unless it is one
// that may come before the name of a command.
size_t common_option_words(const std::string &word);

// Like every group of options, it declares itself when it is made, and is filled by line.parse().
struct CommonOptions {
    // A command that must work while a settings file is broken reads them only on request.
    enum class ReadSettings { when_parsed, on_request };

    explicit CommonOptions(CommandLine &line, ReadSettings moment = ReadSettings::when_parsed);
    CommonOptions(const CommonOptions &) = delete;
    CommonOptions &operator=(const CommonOptions &) = delete;

    void read_settings();

    // Loads the plugins, asking only for the kinds of device that the text of --device can name.
    Registry open_registry(std::string_view device_text = {}) const;

    bool json = false;
    std::vector<std::string> assignments; // of --set
    Settings settings;
    RegistryOptions plugins;
};

} // namespace backplane
