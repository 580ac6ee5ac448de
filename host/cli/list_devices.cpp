#include <algorithm>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "cluster_flag.hpp"
#include "commands.hpp"
#include "common_options.hpp"
#include "device_listing.hpp"
#include "log.hpp"
#include "plugin_names.hpp"
#include "process.hpp"

namespace backplane {
namespace {

std::string device_row(const Device &device) {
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
    return fmt::format("{:<9} {:<13} {:<12} {}", device.id, device.plugin_name,
                       kind_name(device.info.kind), text);
}

// By the ending `_choice` a plugin marks what it chose on the user's behalf, and why. Without
// --verbose only those are shown, each once, and only the best route to each piece of hardware.
void print_devices(const std::vector<Device> &devices) {
    fmt::print(results(), "Devices:{}\n", devices.empty() ? " none" : "");
    std::set<std::string> shown;
    for (const Device &device : devices) {
        if (!is_verbose() && !device.same_as.empty()) {
            continue;
        }
        fmt::print(results(), "  {}\n", device_row(device));
        for (const auto &[key, value] : properties_of(device)) {
            const std::string line = fmt::format("{}: {}", key, value);
            if (is_verbose() ||
                (std::string_view(key).ends_with("_choice") && shown.insert(line).second)) {
                fmt::print(results(), "      {}\n", line);
            }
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

void print_unused_cards(const Registry &registry) {
    const char *heading = "\nCards that no plugin serves:\n";
    for (const UnusedCard &card : unused_cards(registry)) {
        fmt::print(results(), "{}  {}  {}, kernel driver: {}\n", std::exchange(heading, ""),
                   card.address, card.description,
                   card.kernel_driver.empty() ? "none" : card.kernel_driver);
        print_advice(card.reason, card.hint);
    }
}

// A plugin without devices is news if it is broken or has warned, unless another build of it works.
// One that has quietly found no driver is only named, and a variant for other processors not even
// that. Without a CPU nothing runs, so then all is shown, as with --verbose.
void print_plugins(const Registry &registry, bool shows_all) {
    std::set<std::string> working;
    for (const Device &device : registry.devices()) {
        working.insert(device.plugin_name);
    }
    std::set<std::string> driverless;
    std::set<std::string> disabled;
    const char *heading = shows_all ? "\nPlugins:\n" : "\nPlugins that failed:\n";
    for (const auto &plugin : registry.plugins()) {
        const Verdict &verdict = plugin->verdict();
        const bool is_idle = !working.contains(plugin->name());
        if (shows_all || verdict.is_fault() || (is_idle && plugin->has_warned())) {
            fmt::print(results(), "{}  {:<13} {:<12} {}\n", std::exchange(heading, ""),
                       plugin->name(), status_name(verdict.status), plugin->path().string());
            print_advice(verdict.reason, verdict.hint);
        } else if (verdict.status == PluginStatus::disabled) {
            disabled.insert(plugin->name());
        } else if (is_idle && !is_cpu_variant(plugin->name())) {
            driverless.insert(is_advised_by_card(plugin->name())
                                  ? plugin->name()
                                  : fmt::format("{} ({})", plugin->name(), verdict.reason));
        }
    }
    if (!driverless.empty()) {
        fmt::print(results(), "No driver or device for: {} (--verbose tells more)\n",
                   fmt::join(driverless, ", "));
    }
    if (!disabled.empty()) {
        fmt::print(results(), "Disabled by plugins.disable: {}\n", fmt::join(disabled, ", "));
    }
}

void print_listing(const Registry &registry) {
    const bool shows_all =
        is_verbose() || std::ranges::none_of(registry.devices(), &Device::is_cpu);
    print_devices(registry.devices());
    print_unused_cards(registry);
    print_plugins(registry, shows_all);
    if (shows_all) {
        fmt::print(results(), "\nLooked for plugins in:\n");
        for (const std::filesystem::path &directory : registry.directories()) {
            std::error_code ignored;
            fmt::print(results(), "  {}{}\n", directory.string(),
                       std::filesystem::exists(directory, ignored) ? "" : " (does not exist)");
        }
    }
}

// One line for each device, and for each card or plugin that gave none.
Json brief_listing(const Registry &registry) {
    Json rows = {{"Devices", Json::array()}, {"Without a device", Json::array()}};
    for (const Device &device : registry.devices()) {
        rows["Devices"].push_back(device_row(device));
    }
    for (const UnusedCard &card : unused_cards(registry)) {
        rows["Without a device"].push_back(card.text());
    }
    for (const auto &plugin : registry.plugins()) {
        if (plugin->devices().empty()) {
            const Verdict &verdict = plugin->verdict();
            rows["Without a device"].push_back(fmt::format(
                "{:<13} {:<12} {}", plugin->name(), status_name(verdict.status), verdict.text()));
        }
    }
    return rows;
}

void print_brief_listings(const std::vector<Json> &ranks) {
    size_t host_width = 0;
    for (const Json &rank : ranks) {
        host_width = std::max(host_width, rank["host"].get<std::string>().size());
    }
    const char *gap = "";
    for (const auto &section : ranks.front()["report"].items()) {
        std::string heading = fmt::format("{}{}:\n", std::exchange(gap, "\n"), section.key());
        for (size_t rank = 0; rank < ranks.size(); ++rank) {
            for (const Json &row : ranks[rank]["report"][section.key()]) {
                fmt::print(results(), "{}  rank {:<3} {:<{}}  {}\n", std::exchange(heading, ""),
                           rank, ranks[rank]["host"].get<std::string>(), host_width,
                           row.get<std::string>());
            }
        }
    }
}

// A device has a rank of its own, so that of its process is `cluster_rank`.
Json merged_listings(const std::vector<Json> &ranks) {
    Json merged;
    for (const char *list : {"devices", "unused_cards", "plugins"}) {
        merged[list] = Json::array();
        for (size_t rank = 0; rank < ranks.size(); ++rank) {
            for (Json entry : ranks[rank]["report"][list]) {
                entry["cluster_rank"] = rank;
                entry["host"] = ranks[rank]["host"];
                merged[list].push_back(std::move(entry));
            }
        }
    }
    return merged;
}

Registry examined_registry(const CommonOptions &common) {
    Registry registry = common.open_registry();
    if (is_verbose()) {
        registry.verify_all();
    }
    return registry;
}

void list_cluster(ClusterRank &rank, const CommonOptions &common) {
    const std::vector<Json> ranks = rank.gather(common.settings, [&] {
        return (common.json ? device_listing : brief_listing)(examined_registry(common));
    });
    if (ranks.empty()) {
        return;
    }
    if (common.json) {
        print_json(merged_listings(ranks));
    } else {
        print_brief_listings(ranks);
    }
}

} // namespace

void list_devices_command(CommandLine &line) {
    ClusterFlag cluster(line);
    CommonOptions common(line);
    line.parse();

    share_one_heap();
    reserve_standard_output();
    if (cluster.rank) {
        list_cluster(*cluster.rank, common);
    } else if (common.json) {
        print_json(device_listing(examined_registry(common)));
    } else {
        print_listing(examined_registry(common));
    }
}

} // namespace backplane
