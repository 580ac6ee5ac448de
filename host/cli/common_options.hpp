// The options that every command takes.
#pragma once

#include <string_view>

#include "command_line.hpp"
#include "registry.hpp"
#include "settings.hpp"

namespace backplane {

// Like every group of options, it declares itself when it is made, and is filled by line.parse().
struct CommonOptions {
    explicit CommonOptions(CommandLine &line);
    CommonOptions(const CommonOptions &) = delete;
    CommonOptions &operator=(const CommonOptions &) = delete;

    // Loads the plugins, asking only for the kinds of device that the text of --device can name.
    Registry open_registry(std::string_view device_text = {}) const;

    bool json = false;
    Settings settings = Settings::from_process_environment();
    RegistryOptions plugins;
};

} // namespace backplane
