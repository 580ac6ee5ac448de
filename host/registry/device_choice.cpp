// From the text of --device to a list of devices.
#include <algorithm>
#include <functional>
#include <iterator>
#include <stdexcept>

#include <fmt/format.h>

#include "closed_cards.hpp"
#include "hidden_cards.hpp"
#include "log.hpp"
#include "registry.hpp"
#include "words.hpp"

namespace backplane {
namespace {

bool means_cpu(std::string_view word) {
    return word == "none" || word == "cpu";
}

template <typename Predicate>
std::vector<Device> devices_where(const Registry &registry, Predicate predicate) {
    std::vector<Device> devices;
    std::ranges::copy_if(registry.devices(), std::back_inserter(devices), predicate);
    return devices;
}

// Two routes may have nothing in common but a third, which knows both the UUID and the address.
bool lead_to_one_place(const Device &a, const Device &b) {
    const auto best_route = [](const Device &device) {
        return device.same_as.empty() ? device.id : device.same_as;
    };
    return best_route(a) == best_route(b);
}

bool has_route_to(const std::vector<Device> &devices, const Device &device) {
    return std::ranges::any_of(
        devices, [&](const Device &other) { return lead_to_one_place(other, device); });
}

Device best_cpu(const Registry &registry) {
    for (const Device &device : registry.devices()) {
        if (device.is_cpu() && device.same_as.empty()) {
            return device;
        }
    }
    std::vector<std::string> directories(registry.directories().begin(),
                                         registry.directories().end());
    throw std::runtime_error(
        fmt::format("no plugin in {} offers a CPU device; --list-devices gives the reasons, and "
                    "--plugin-dir names another directory",
                    fmt::join(directories, " or ")));
}

// Work that moves to the CPU in silence looks like a slow GPU. A card that was kept out of a
// container is missing on purpose, and without Vulkan its permissions would change nothing.
void warn_of_closed_cards(const Registry &registry) {
    const auto is_vulkan = [](const auto &plugin) { return plugin->name() == "vulkan"; };
    if (std::ranges::none_of(registry.plugins(), is_vulkan)) {
        return;
    }
    for (const ClosedCard &card : closed_cards(registry.devices())) {
        if (card.lacks_permission) {
            log_warning(fmt::format("the card at {} is not used: {}; {}", card.address, card.reason,
                                    card.hint));
        }
    }
}

std::vector<Device> default_devices(const Registry &registry) {
    auto devices = devices_where(registry, [](const Device &device) { return device.is_default; });
    std::ranges::stable_partition(devices, &Device::is_gpu);
    if (std::ranges::none_of(devices, &Device::is_gpu)) {
        warn_of_closed_cards(registry);
    }
    return devices;
}

// The verdicts of the plugins that gave no device, but for CPU variants, which are named after the
// CPU's family; then the cards that are hidden or closed.
std::string reasons_for_no_gpu(const Registry &registry) {
    const std::string cpu_family = lower_case(best_cpu(registry).info.family);
    std::string reasons;
    for (const auto &plugin : registry.plugins()) {
        if (plugin->devices().empty() && !lower_case(plugin->name()).starts_with(cpu_family)) {
            reasons += fmt::format(" ({}: {})", plugin->name(), plugin->verdict().text());
        }
    }
    for (const Device &device : registry.devices()) {
        if (is_hidden(device, registry.devices())) {
            reasons += fmt::format(" ({}: hidden by {})", device.id, hiding_variable);
        }
    }
    for (const ClosedCard &card : closed_cards(registry.devices())) {
        reasons += fmt::format(" ({}: {}; {})", card.address, card.reason, card.hint);
    }
    return reasons;
}

std::vector<Device> best_gpus(const Registry &registry) {
    for (const uint32_t kind : {BP_KIND_GPU, BP_KIND_INTEGRATED}) {
        auto devices = devices_where(registry, [&](const Device &device) {
            return device.info.kind == kind && device.same_as.empty() &&
                   !is_hidden(device, registry.devices());
        });
        if (!devices.empty()) {
            return devices;
        }
    }
    throw std::runtime_error(
        fmt::format("--device gpu: no plugin offers a GPU{}; --device none runs on the CPU",
                    reasons_for_no_gpu(registry)));
}

[[noreturn]] void throw_no_such_device(const Registry &registry, const std::string &word) {
    // A plugin's ids are mostly its name and a number, so its verdict explains those too.
    const std::string family = word.substr(0, word.find_last_not_of("0123456789") + 1);
    for (const auto &plugin : registry.plugins()) {
        const std::string name = lower_case(plugin->name());
        if ((name == word || name == family) && plugin->devices().empty()) {
            throw std::runtime_error(fmt::format("--device {}: the plugin {} offers no device: {}",
                                                 word, plugin->name(), plugin->verdict().text()));
        }
    }
    std::vector<std::string> choices;
    for (const Device &device : registry.devices()) {
        choices.push_back(fmt::format("{} ({})", device.id, device.plugin_name));
    }
    choices.emplace_back("none");
    throw std::runtime_error(fmt::format("--device {}: there is no such device or plugin; choose "
                                         "from {}",
                                         word, fmt::join(choices, ", ")));
}

// Software and hidden cards count only if the plugin has nothing else that could be meant.
std::vector<Device> devices_of_plugin(const Registry &registry, const std::string &name) {
    std::vector<Device> devices;
    for (const Device &device : registry.devices()) {
        if (lower_case(device.plugin_name) == name && !has_route_to(devices, device)) {
            devices.push_back(device);
        }
    }
    const auto is_software = [](const Device &device) {
        return device.info.kind == BP_KIND_SOFTWARE;
    };
    const auto is_out_of_sight = [&](const Device &device) {
        return is_hidden(device, registry.devices());
    };
    if (!std::ranges::all_of(devices, is_software)) {
        std::erase_if(devices, is_software);
    }
    if (!std::ranges::all_of(devices, is_out_of_sight)) {
        std::erase_if(devices, is_out_of_sight);
    }
    return devices;
}

std::vector<Device> devices_named(const Registry &registry, const std::string &word) {
    if (means_cpu(word)) {
        return {best_cpu(registry)};
    }
    if (word == "gpu") {
        return best_gpus(registry);
    }
    if (const auto named = std::ranges::find(registry.devices(), word, &Device::id);
        named != registry.devices().end()) {
        return {*named};
    }
    std::vector<Device> devices = devices_of_plugin(registry, word);
    if (devices.empty()) {
        throw_no_such_device(registry, word);
    }
    return devices;
}

void add_once(std::vector<Device> &chosen, const Device &device) {
    for (const Device &other : chosen) {
        if (other.id == device.id) {
            return;
        }
        if (lead_to_one_place(other, device)) {
            throw std::runtime_error(fmt::format(
                "--device: {} ({}) and {} ({}) are the same hardware; name only one of them",
                other.id, other.plugin_name, device.id, device.plugin_name));
        }
    }
    chosen.push_back(device);
}

} // namespace

uint32_t wanted_kinds(std::string_view device_text) {
    return means_cpu(lower_case(device_text)) ? uint32_t{BP_KIND_CPU} : all_device_kinds;
}

std::vector<Device> choose_devices(const Registry &registry, std::string_view device_text) {
    const std::vector<std::string> words = split_list(lower_case(device_text), ',');
    std::vector<Device> chosen = words.empty() ? default_devices(registry) : std::vector<Device>();
    for (const std::string &word : words) {
        for (const Device &device : devices_named(registry, word)) {
            add_once(chosen, device);
        }
    }
    if (std::ranges::none_of(chosen, &Device::is_cpu)) {
        chosen.push_back(best_cpu(registry));
    }
    std::ranges::stable_partition(chosen, std::not_fn(&Device::is_cpu));
    return chosen;
}

} // namespace backplane
