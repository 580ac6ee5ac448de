// Every plugin that was found, with its verdict, and every device, ranked.
//
//     const Registry registry(settings, {.wanted_kinds = wanted_kinds(device_text)});
//     const std::vector<Device> devices = choose_devices(registry, device_text);
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>
#include <vector>

#include "device.hpp"
#include "loaded_plugin.hpp"
#include "settings.hpp"

namespace backplane {

struct RegistryOptions {
    std::vector<std::filesystem::path> directories; // --plugin-dir
    std::vector<std::filesystem::path> files;       // --plugin
    bool scan_directories = true;
    uint32_t wanted_kinds = all_device_kinds;
};

// Plugins shut down with it, so it must outlive every session.
class Registry {
public:
    explicit Registry(const Settings &settings, const RegistryOptions &options = {});

    // Where it looked.
    const std::vector<std::filesystem::path> &directories() const { return directories_; }

    const std::vector<std::unique_ptr<LoadedPlugin>> &plugins() const { return plugins_; }

    // The better routes come first.
    const std::vector<Device> &devices() const { return devices_; }

private:
    void load(const std::filesystem::path &file, const Settings &settings, uint32_t wanted_kinds);
    void collect_devices();
    void join_routes();
    void mark_superseded_plugins();
    void mark_default_devices();

    std::vector<std::filesystem::path> directories_;
    std::vector<std::unique_ptr<LoadedPlugin>> plugins_;
    std::vector<Device> devices_;
};

// The text of --device is a list, separated by commas and in any letter case, of ids, plugin names,
// `gpu` and `none`. Empty text asks for the default.

// The kinds of device that the text can name, so that `none` opens no GPU driver.
uint32_t wanted_kinds(std::string_view device_text);

// The devices to use, in order. The last, and no other, is a CPU device, which takes what the
// others cannot. Throws if a device that is named cannot be had.
std::vector<Device> choose_devices(const Registry &registry, std::string_view device_text);

} // namespace backplane
