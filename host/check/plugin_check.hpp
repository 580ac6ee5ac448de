// Puts one plugin file through every case, in a child process: a crash fails the case that it
// happens in, and a new child goes on with the next.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "conformance.hpp"
#include "settings.hpp"

namespace backplane::check {

struct PluginResult {
    std::string device_id; // empty for a case of the whole plugin
    std::string subject;   // the plugin's name and the device's description, or the file's name
    CaseResult result;
};

// Throws if the plugin offers no device. With plugins.probe off, it runs in this process, which
// must in any case have loaded no plugin and started no thread.
void check_plugin(const std::filesystem::path &file, Settings settings,
                  const ConformanceOptions &options,
                  const std::function<void(const PluginResult &)> &report);

} // namespace backplane::check
