// Holds every plugin that was found, with its verdict, and every device, ranked.
//
//     const Registry registry(settings, {.wanted_kinds = wanted_kinds(device_text)});
//     const std::vector<Device> devices = choose_devices(registry, device_text);
//
// Threads may share a registry, or each make their own.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "device.hpp"
#include "loaded_plugin.hpp"
#include "plugin_source.hpp"
#include "settings.hpp"

namespace backplane {

struct RegistryOptions {
    std::vector<std::filesystem::path> directories;      // --plugin-dir
    std::vector<std::filesystem::path> files;            // --plugin
    std::vector<PluginSource> linked = linked_plugins(); // they stand in for our own directory
    bool scan_directories = true;
    uint32_t wanted_kinds = all_device_kinds;

    // Only the default devices will be asked for, so a plugin that has none of them may be left
    // unloaded, and its driver with it.
    bool only_for_default = false;
};

// Plugins shut down with it, so it must outlive every session.
class Registry {
public:
    explicit Registry(const Settings &settings, const RegistryOptions &options = {});

    const Settings &settings() const { return settings_; }

    // Returns the directories that were searched.
    const std::vector<std::filesystem::path> &directories() const { return directories_; }

    const std::vector<std::unique_ptr<LoadedPlugin>> &plugins() const { return plugins_; }

    // Returns the CPU's variants, then each other family, in the order of their ids.
    const std::vector<Device> &devices() const { return devices_; }

    // Has the device compute the known answer, once, and says what is wrong with it, if anything.
    std::optional<Verdict> verify(const Device &device) const;

    // Does that for all devices but the hidden ones, and leaves out those that fail.
    void verify_all();

private:
    void probe_plugins();
    void load_for_default(size_t given_count);
    std::vector<Device> expected_defaults() const;
    void choose_among_namesakes(size_t given_count);
    void show_warnings();
    std::vector<Device> collect_devices() const;
    void judge_routes();
    LoadedPlugin &plugin_of(const Device &device) const;

    Settings settings_;
    std::vector<std::filesystem::path> directories_;
    std::vector<std::unique_ptr<LoadedPlugin>> plugins_;
    std::vector<Device> devices_;
};

// The text of --device is a list, separated by commas and in any letter case, of ids, plugin names,
// `gpu` and `none`. Empty text asks for the default.

// Returns the kinds of device that the text can name, so that asking for a CPU opens no GPU driver.
uint32_t wanted_kinds(std::string_view device_text);

// Returns the devices to use, in order, each of which has given the known answer. The last, and no
// other, is a CPU device, which takes what the others cannot. Throws if a device that is named
// cannot be had.
std::vector<Device> choose_devices(const Registry &registry, std::string_view device_text);

} // namespace backplane
