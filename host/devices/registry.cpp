#include "registry.hpp"

#include <algorithm>
#include <functional>
#include <future>
#include <map>
#include <set>
#include <tuple>

#include <fmt/core.h>

#include "device.hpp"
#include "installation.hpp"
#include "log.hpp"
#include "plugin_names.hpp"
#include "plugin_source.hpp"
#include "words.hpp"

namespace backplane {
namespace {

int32_t best_rank(const LoadedPlugin *plugin) {
    int32_t best = INT32_MIN;
    for (const Device &device : plugin->expected_devices()) {
        best = std::max(best, device.info.rank);
    }
    return best;
}

// These decide between builds of one plugin, in this order.
struct Merit {
    bool is_given = false; // with --plugin
    size_t device_count = 0;
    int32_t rank = 0;

    auto operator<=>(const Merit &) const = default;
};

Verdict outdone(const Merit &loser, const Merit &winner, const std::filesystem::path &by) {
    const char *advantage = winner == loser || winner.is_given != loser.is_given ? "came first"
                            : winner.device_count != loser.device_count ? "serves more devices"
                                                                        : "ranks higher";
    return {PluginStatus::superseded,
            fmt::format("{} has the same name, and {}", by.string(), advantage),
            "to use this one, give it with --plugin, or remove the other"};
}

// A run on the CPU has to explain every card, which takes every plugin's own word. Builds of one
// plugin count together, since rank is not all that decides between them.
bool is_needless(const LoadedPlugin &plugin, const std::vector<Device> &defaults) {
    const std::vector<Device> &own = plugin.expected_devices();
    return !own.empty() && std::ranges::none_of(own, &Device::is_cpu) &&
           std::ranges::any_of(defaults, &Device::is_gpu) &&
           std::ranges::count(defaults, own.front().plugin_name, &Device::plugin_name) == 0;
}

void apply_device_order(std::vector<Device> &devices, const std::vector<std::string> &order) {
    for (Device &device : devices) {
        const auto entry = std::ranges::find_if(order, [&](const std::string &word) {
            return lower_case(word) == device.id ||
                   lower_case(word) == lower_case(device.plugin_name);
        });
        device.preference = static_cast<uint32_t>(entry - order.begin());
    }
}

} // namespace

Registry::Registry(const Settings &settings, const RegistryOptions &options) : settings_(settings) {
    if (options.scan_directories) {
        directories_ = plugin_directories(settings, options.directories);
    }
    if (!options.linked.empty()) {
        std::erase(directories_, plugin_directory());
    }

    // Of two plugins that are equally good the first wins, so those that were given lead.
    std::vector<PluginSource> sources;
    for (const std::filesystem::path &file : plugin_files(options.files, directories_)) {
        sources.push_back({file});
    }
    const size_t given_count = plugin_files(options.files, {}).size();
    sources.insert(sources.begin() + static_cast<ptrdiff_t>(given_count), options.linked.begin(),
                   options.linked.end());
    for (const PluginSource &source : sources) {
        plugins_.push_back(std::make_unique<LoadedPlugin>(source, settings, options.wanted_kinds));
    }

    probe_plugins();
    if (options.only_for_default) {
        load_for_default(given_count);
    }
    std::ranges::for_each(plugins_, &LoadedPlugin::load);
    choose_among_namesakes(given_count);
    show_warnings();
    devices_ = collect_devices();
    judge_routes();
}

// A card may admit only one process at a time, so a plugin that may open one is left waiting until
// every child is gone. The others load at once.
void Registry::probe_plugins() {
    std::vector<std::future<void>> probes;
    for (const auto &plugin : plugins_) {
        probes.push_back(std::async([&plugin] {
            plugin->probe();
            if (plugin->needs_no_card()) {
                plugin->load();
            }
        }));
    }
    std::ranges::for_each(probes, &std::future<void>::get);
}

// The plugins that the probes show to be needless keep waiting, unless the others turn out as
// expected and give the known answer.
void Registry::load_for_default(size_t given_count) {
    std::vector<Device> defaults = expected_defaults();
    std::vector<LoadedPlugin *> spare;
    for (const auto &plugin : plugins_) {
        if (plugin->is_waiting() && is_needless(*plugin, defaults)) {
            spare.push_back(plugin.get());
        } else {
            plugin->load();
        }
    }
    if (spare.empty()) {
        return;
    }
    choose_among_namesakes(given_count);
    defaults = expected_defaults();
    const auto stays_needless = [&](const auto *plugin) { return is_needless(*plugin, defaults); };
    const auto fails = [&](const Device &device) { return verify(device).has_value(); };
    if (std::ranges::all_of(spare, stays_needless) && std::ranges::none_of(defaults, fails)) {
        std::ranges::for_each(spare, &LoadedPlugin::leave_unloaded);
    }
}

std::vector<Device> Registry::expected_defaults() const {
    std::vector<Device> devices = collect_devices();
    rank_devices(devices);
    std::erase_if(devices, std::not_fn(&Device::is_default));
    return devices;
}

void Registry::choose_among_namesakes(size_t given_count) {
    std::vector<Merit> merits;
    std::map<std::string, size_t> winners;
    for (size_t i = 0; i < plugins_.size(); ++i) {
        const LoadedPlugin &plugin = *plugins_[i];
        merits.push_back({i < given_count, plugin.devices().size(), best_rank(&plugin)});
        if (plugin.is_active()) {
            size_t &winner = winners.try_emplace(plugin.name(), i).first->second;
            winner = merits[i] > merits[winner] ? i : winner;
        }
    }
    for (size_t i = 0; i < plugins_.size(); ++i) {
        LoadedPlugin &plugin = *plugins_[i];
        if (const size_t winner = plugin.is_active() ? winners[plugin.name()] : i; winner != i) {
            plugin.withdraw_all(outdone(merits[i], merits[winner], plugins_[winner]->path()));
        }
    }
}

// A build that cannot run is no news if another one works, or has quietly found no hardware.
void Registry::show_warnings() {
    std::vector<std::vector<std::string>> warnings;
    std::set<std::string> settled;
    for (const auto &plugin : plugins_) {
        const bool is_quiet = warnings.emplace_back(plugin->take_warnings()).empty();
        if (plugin->is_active() ||
            (is_quiet && plugin->verdict().status == PluginStatus::declined)) {
            settled.insert(plugin->name());
        }
    }
    std::set<std::string> shown;
    for (size_t i = 0; i < plugins_.size(); ++i) {
        const bool is_news = plugins_[i]->is_active() || !settled.contains(plugins_[i]->name());
        for (const std::string &warning : warnings[i]) {
            if (is_news && shown.insert(warning).second) {
                log_warning(warning);
            }
        }
    }
}

// Plugins go by rank, which makes the widest CPU variant cpu0. The devices of one plugin keep its
// order, which makes cuda1 the card that the driver calls 1.
std::vector<Device> Registry::collect_devices() const {
    std::vector<const LoadedPlugin *> ranked;
    for (const auto &plugin : plugins_) {
        ranked.push_back(plugin.get());
    }
    std::ranges::stable_sort(ranked, std::greater(), best_rank);

    struct Family {
        size_t place;
        int size = 0;
    };
    std::map<std::string, Family> families;
    std::vector<Device> devices;
    for (const LoadedPlugin *plugin : ranked) {
        for (Device device : plugin->expected_devices()) {
            const std::string name = lower_case(device.info.family);
            Family &family = families.try_emplace(name, Family{families.size()}).first->second;
            device.id = name + std::to_string(family.size++);
            devices.push_back(std::move(device));
        }
    }
    std::ranges::stable_sort(devices, {}, [&](const Device &device) {
        return std::pair(!device.is_cpu(), families.at(lower_case(device.info.family)).place);
    });

    // Which cards are hidden is a fact of the machine, whatever routes the user prefers.
    rank_devices(devices);
    for (Device &device : devices) {
        device.is_hidden = is_hidden(device, devices);
    }
    apply_device_order(devices, settings_.words("devices.order"));
    return devices;
}

void Registry::judge_routes() {
    rank_devices(devices_);
    for (const auto &plugin : plugins_) {
        const auto is_own = [&](const Device &device) { return plugin->offers(device); };
        const auto own = std::ranges::find_if(devices_, is_own);
        if (own == devices_.end()) {
            continue;
        }
        if (std::ranges::any_of(devices_, [&](const Device &device) {
                return is_own(device) && device.same_as.empty();
            })) {
            plugin->set_verdict({PluginStatus::active});
            continue;
        }
        const Device &better = *std::ranges::find(devices_, own->same_as, &Device::id);
        plugin->set_verdict(
            {PluginStatus::superseded,
             fmt::format("{} is {} route to the same hardware", better.plugin_name,
                         better.preference < own->preference ? "by devices.order the preferred"
                                                             : "a better"),
             fmt::format("--device {} uses it all the same", plugin->name())});
    }
}

LoadedPlugin &Registry::plugin_of(const Device &device) const {
    return **std::ranges::find_if(plugins_, [&](const auto &one) { return one->offers(device); });
}

std::optional<Verdict> Registry::verify(const Device &device) const {
    return plugin_of(device).verify(device);
}

void Registry::verify_all() {
    std::vector<std::tuple<LoadedPlugin *, Device, Verdict>> failures;
    for (const Device &device : devices_) {
        if (const auto failure = device.is_hidden ? std::nullopt : verify(device)) {
            failures.emplace_back(&plugin_of(device), device, *failure);
        }
    }
    for (const auto &[plugin, device, failure] : failures) {
        plugin->withdraw(device);
        devices_.erase(std::ranges::find(devices_, device.id, &Device::id));
    }
    judge_routes();

    // A plugin that has other devices left keeps its status.
    for (auto &[plugin, device, failure] : failures) {
        if (!plugin->devices().empty()) {
            failure = {plugin->verdict().status,
                       fmt::format("{} is left out: {}", device.id, failure.reason), failure.hint};
        }
        plugin->set_verdict(failure);
    }
}

} // namespace backplane
