#include <utility>

#include <fmt/core.h>

#include "commands.hpp"
#include "common_options.hpp"
#include "device_listing.hpp"
#include "hidden_cards.hpp"
#include "log.hpp"
#include "standard_output.hpp"
#include "unused_cards.hpp"

namespace backplane {
namespace {

void print_device(const Device &device) {
    std::string text = device.info.description;
    if (device.info.memory_total > 0) {
        text += fmt::format(", {} of {} MiB free", device.info.memory_free >> 20,
                            device.info.memory_total >> 20);
    }
    if (device.is_default) {
        text += " (default)";
    } else if (!device.same_as.empty()) {
        text += fmt::format(" (same as {})", device.same_as);
    } else if (device.is_hidden) {
        text += fmt::format(" (hidden by {}; used only when named)", hiding_variable);
    } else if (device.info.kind == BP_KIND_SOFTWARE) {
        text += " (used only when named)";
    }
    fmt::print(results(), "  {:<9} {:<13} {:<12} {}\n", device.id, device.plugin_name,
               kind_name(device.info.kind), text);
    for (const auto &[key, value] : properties_of(device)) {
        // By this ending a plugin marks what it chose on the user's behalf, and why.
        if (is_verbose() || std::string_view(key).ends_with("_choice")) {
            fmt::print(results(), "      {}: {}\n", key, value);
        }
    }
}

void print_advice(const std::string &reason, const std::string &hint) {
    for (const std::string &text : {reason, hint}) {
        if (!text.empty()) {
            fmt::print(results(), "      {}\n", text);
        }
    }
}

void print_listing(const Registry &registry) {
    fmt::print(results(), "Devices:{}\n", registry.devices().empty() ? " none" : "");
    for (const Device &device : registry.devices()) {
        print_device(device);
    }

    const char *heading = "\nGPUs that no plugin serves:\n";
    for (const UnusedCard &card : unused_cards(registry)) {
        fmt::print(results(), "{}  {}  {}, kernel driver: {}\n", std::exchange(heading, ""),
                   card.address, card.description,
                   card.kernel_driver.empty() ? "none" : card.kernel_driver);
        print_advice(card.reason, card.hint);
    }

    heading = is_verbose() ? "\nPlugins:\n" : "\nPlugins that gave no device:\n";
    for (const auto &plugin : registry.plugins()) {
        if (is_verbose() || plugin->devices().empty()) {
            const Verdict &verdict = plugin->verdict();
            fmt::print(results(), "{}  {:<13} {:<12} {}\n", std::exchange(heading, ""),
                       plugin->name(), status_name(verdict.status), plugin->path().string());
            print_advice(verdict.reason, verdict.hint);
        }
    }

    fmt::print(results(), "\nLooked for plugins in:\n");
    for (const std::filesystem::path &directory : registry.directories()) {
        std::error_code ignored;
        fmt::print(results(), "  {}{}\n", directory.string(),
                   std::filesystem::exists(directory, ignored) ? "" : " (does not exist)");
    }
}

} // namespace

void list_devices_command(CommandLine &line) {
    CommonOptions common(line);
    line.parse();

    reserve_standard_output();
    Registry registry = common.open_registry();
    if (is_verbose()) {
        registry.verify_all();
    }
    if (common.json) {
        print_json(device_listing(registry));
    } else {
        print_listing(registry);
    }
}

} // namespace backplane
