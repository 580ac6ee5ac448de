#include <utility>

#include <fmt/core.h>

#include "backplane/helpers.h"
#include "closed_cards.hpp"
#include "commands.hpp"
#include "common_options.hpp"
#include "hidden_cards.hpp"
#include "json_output.hpp"
#include "log.hpp"

namespace backplane {
namespace {

// The plugin's own properties, after those fields of the device that people look for among them.
std::vector<bp_property> properties_of(const Device &device) {
    std::vector<bp_property> properties = {{"driver_version", device.info.driver_version},
                                           {"pci_address", device.info.pci_address}};
    for (uint32_t i = 0; i < device.info.properties.count; ++i) {
        properties.push_back(
            *static_cast<const bp_property *>(bp_element(&device.info.properties, i)));
    }
    std::erase_if(properties, [](const bp_property &entry) { return !entry.key || !entry.value; });
    return properties;
}

Json to_json(const Device &device, const Registry &registry) {
    Json properties = Json::object();
    for (const auto &[key, value] : properties_of(device)) {
        properties[key] = value;
    }
    return {{"id", device.id},
            {"plugin", device.plugin_name},
            {"kind", kind_name(device.info.kind)},
            {"description", device.info.description},
            {"memory_total", device.info.memory_total},
            {"memory_free", device.info.memory_free},
            {"default", device.is_default},
            {"same_as", device.same_as.empty() ? Json() : Json(device.same_as)},
            {"hidden", is_hidden(device, registry.devices())},
            {"rank", device.info.rank},
            {"properties", properties}};
}

Json to_json(const Registry &registry) {
    Json listing = {{"devices", Json::array()},
                    {"closed_cards", Json::array()},
                    {"plugins", Json::array()},
                    {"directories", Json::array()}};
    for (const Device &device : registry.devices()) {
        listing["devices"].push_back(to_json(device, registry));
    }
    for (const ClosedCard &card : closed_cards(registry.devices())) {
        listing["closed_cards"].push_back(
            {{"address", card.address}, {"reason", card.reason}, {"hint", card.hint}});
    }
    for (const auto &plugin : registry.plugins()) {
        listing["plugins"].push_back({{"name", plugin->name()},
                                      {"path", plugin->path().string()},
                                      {"status", status_name(plugin->verdict().status)},
                                      {"reason", plugin->verdict().reason},
                                      {"hint", plugin->verdict().hint}});
    }
    for (const std::filesystem::path &directory : registry.directories()) {
        listing["directories"].push_back(directory.string());
    }
    return listing;
}

void print_device(const Device &device, const Registry &registry) {
    std::string text = device.info.description;
    if (device.info.memory_total > 0) {
        text += fmt::format(", {} of {} MiB free", device.info.memory_free >> 20,
                            device.info.memory_total >> 20);
    }
    if (device.is_default) {
        text += " (default)";
    } else if (!device.same_as.empty()) {
        text += fmt::format(" (same as {})", device.same_as);
    } else if (is_hidden(device, registry.devices())) {
        text += fmt::format(" (hidden by {}; used only when named)", hiding_variable);
    } else if (device.info.kind == BP_KIND_SOFTWARE) {
        text += " (used only when named)";
    }
    fmt::print("  {:<9} {:<13} {:<12} {}\n", device.id, device.plugin_name,
               kind_name(device.info.kind), text);
    if (is_verbose()) {
        for (const auto &[key, value] : properties_of(device)) {
            fmt::print("      {}: {}\n", key, value);
        }
    }
}

void print_plugin(const LoadedPlugin &plugin) {
    const Verdict &verdict = plugin.verdict();
    fmt::print("  {:<13} {:<12} {}\n", plugin.name(), status_name(verdict.status),
               plugin.path().string());
    for (const std::string &text : {verdict.reason, verdict.hint}) {
        if (!text.empty()) {
            fmt::print("      {}\n", text);
        }
    }
}

void print_listing(const Registry &registry) {
    fmt::print("Devices:{}\n", registry.devices().empty() ? " none" : "");
    for (const Device &device : registry.devices()) {
        print_device(device, registry);
    }

    const char *heading = "\nCards that cannot be opened:\n";
    for (const ClosedCard &card : closed_cards(registry.devices())) {
        fmt::print("{}  {}\n      {}\n      {}\n", std::exchange(heading, ""), card.address,
                   card.reason, card.hint);
    }

    heading = is_verbose() ? "\nPlugins:\n" : "\nPlugins that gave no device:\n";
    for (const auto &plugin : registry.plugins()) {
        if (is_verbose() || plugin->devices().empty()) {
            fmt::print("{}", std::exchange(heading, ""));
            print_plugin(*plugin);
        }
    }

    if (is_verbose() || registry.devices().empty()) {
        fmt::print("\nLooked for plugins in:\n");
        for (const std::filesystem::path &directory : registry.directories()) {
            fmt::print("  {}\n", directory.string());
        }
    }
}

} // namespace

void list_devices_command(CommandLine &line) {
    CommonOptions common(line);
    line.parse();

    const Registry registry = common.open_registry();
    if (common.json) {
        print_json(to_json(registry));
    } else {
        print_listing(registry);
    }
}

} // namespace backplane
