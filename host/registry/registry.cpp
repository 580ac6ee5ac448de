#include "registry.hpp"

#include <algorithm>
#include <functional>
#include <map>

#include <fmt/core.h>

#include "discovery.hpp"
#include "hidden_cards.hpp"
#include "words.hpp"

namespace backplane {
namespace {

int32_t best_rank(const LoadedPlugin *plugin) {
    int32_t best = INT32_MIN;
    for (const Device &device : plugin->devices()) {
        best = std::max(best, device.info.rank);
    }
    return best;
}

} // namespace

Registry::Registry(const Settings &settings, const RegistryOptions &options) {
    if (options.scan_directories) {
        directories_ = plugin_directories(settings, options.directories);
    }
    for (const std::filesystem::path &file : plugin_files(options.files, directories_)) {
        load(file, settings, options.wanted_kinds);
    }
    collect_devices();
    join_routes();
    mark_superseded_plugins();
    mark_default_devices();
}

void Registry::load(const std::filesystem::path &file, const Settings &settings,
                    uint32_t wanted_kinds) {
    auto plugin = std::make_unique<LoadedPlugin>(file, settings, wanted_kinds);
    for (const auto &earlier : plugins_) {
        if (plugin->is_active() && earlier->is_active() && earlier->name() == plugin->name()) {
            plugin->withdraw_devices();
            plugin->set_verdict(
                {PluginStatus::superseded,
                 fmt::format("{} has the same name, and came first", earlier->path().string()),
                 "remove one of the two, or give this one with --plugin"});
        }
    }
    plugins_.push_back(std::move(plugin));
}

// Plugins go by rank, which makes the widest CPU variant cpu0. The devices of one plugin keep its
// order, which makes cuda1 the card that the driver calls 1.
void Registry::collect_devices() {
    std::vector<const LoadedPlugin *> ranked;
    for (const auto &plugin : plugins_) {
        if (plugin->is_active()) {
            ranked.push_back(plugin.get());
        }
    }
    std::ranges::stable_sort(ranked, std::greater(), best_rank);

    std::map<std::string, int> family_sizes;
    for (const LoadedPlugin *plugin : ranked) {
        for (Device device : plugin->devices()) {
            const std::string family = lower_case(device.info.family);
            device.id = family + std::to_string(family_sizes[family]++);
            devices_.push_back(std::move(device));
        }
    }
}

void Registry::join_routes() {
    std::vector<Device *> by_rank(devices_.size());
    std::ranges::transform(devices_, by_rank.begin(), [](Device &device) { return &device; });
    std::ranges::stable_sort(by_rank, std::greater(),
                             [](const Device *device) { return device->info.rank; });

    for (auto device = by_rank.begin(); device != by_rank.end(); ++device) {
        const auto better = std::find_if(by_rank.begin(), device, [&](const Device *other) {
            return is_same_hardware(other->info, (*device)->info);
        });
        if (better != device) {
            (*device)->same_as = (*better)->same_as.empty() ? (*better)->id : (*better)->same_as;
        }
    }
}

void Registry::mark_superseded_plugins() {
    for (const auto &plugin : plugins_) {
        const bool stands_for_hardware = std::ranges::any_of(devices_, [&](const Device &device) {
            return device.plugin_name == plugin->name() && device.same_as.empty();
        });
        if (plugin->is_active() && !stands_for_hardware) {
            const auto own = std::ranges::find(devices_, plugin->name(), &Device::plugin_name);
            const auto better = std::ranges::find(devices_, own->same_as, &Device::id);
            plugin->set_verdict(
                {PluginStatus::superseded,
                 fmt::format("{} is a better route to the same hardware", better->plugin_name),
                 fmt::format("--device {} uses it all the same", plugin->name())});
        }
    }
}

void Registry::mark_default_devices() {
    const auto mark = [&](uint32_t kinds, size_t at_most) {
        size_t marked = 0;
        for (Device &device : devices_) {
            if ((device.info.kind & kinds) && device.same_as.empty() &&
                !is_hidden(device, devices_) && marked < at_most) {
                device.is_default = true;
                ++marked;
            }
        }
        return marked > 0;
    };
    if (!mark(BP_KIND_GPU | BP_KIND_ACCELERATOR, devices_.size()) && !mark(BP_KIND_INTEGRATED, 1)) {
        mark(BP_KIND_CPU, 1);
    }
}

} // namespace backplane
