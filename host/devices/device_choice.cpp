// Turns the text of --device into a list of devices.
#include <algorithm>
#include <functional>
#include <iterator>
#include <stdexcept>

#include <fmt/format.h>

#include "device.hpp"
#include "log.hpp"
#include "plugin_names.hpp"
#include "registry.hpp"
#include "words.hpp"

namespace backplane {
namespace {

bool means_cpu(std::string_view word) {
    return word == "none" || word == "cpu";
}

std::string family_of(const std::string &id) {
    return id.substr(0, id.find_last_not_of("0123456789") + 1);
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

// Chooses among the devices of a registry that have not failed the known answer.
class Choice {
public:
    Choice(const Registry &registry, std::string_view text)
        : registry_(registry), words_(split_list(lower_case(text), ',')),
          usable_(registry.devices()) {}

    std::vector<Device> make() {
        const auto passes = [&](const Device &device) { return verify(device); };
        std::vector<Device> chosen = candidates();
        while (!std::ranges::all_of(chosen, passes)) {
            chosen = candidates();
        }
        if (words_.empty() && std::ranges::none_of(chosen, &Device::is_gpu)) {
            warn_of_unused_cards();
        }
        return chosen;
    }

private:
    template <typename Predicate>
    std::vector<Device> devices_where(Predicate predicate) const {
        std::vector<Device> devices;
        std::ranges::copy_if(usable_, std::back_inserter(devices), predicate);
        std::ranges::stable_sort(devices, {}, [](const Device &device) {
            return std::pair(device.preference, !device.is_gpu());
        });
        return devices;
    }

    std::vector<Device> candidates() const;
    std::vector<Device> default_devices() const;
    std::vector<Device> devices_named(const std::string &word) const;
    std::vector<Device> devices_of_plugin(const std::string &name) const;
    std::vector<Device> best_gpus() const;
    Device best_cpu() const;
    bool verify(const Device &device);

    void warn_of_unused_cards() const;
    std::string reasons_for_no_gpu() const;
    [[noreturn]] void throw_no_such_device(const std::string &word) const;

    const Registry &registry_;
    std::vector<std::string> words_;
    std::vector<Device> usable_;
    std::string failures_; // as reasons_for_no_gpu gives them
};

std::vector<Device> Choice::candidates() const {
    std::vector<Device> chosen = words_.empty() ? default_devices() : std::vector<Device>();
    for (const std::string &word : words_) {
        for (Device device : devices_named(word)) {
            device.is_named = true;
            add_once(chosen, device);
        }
    }
    if (std::ranges::none_of(chosen, &Device::is_cpu)) {
        chosen.push_back(best_cpu());
    }
    std::ranges::stable_partition(chosen, std::not_fn(&Device::is_cpu));
    return chosen;
}

std::vector<Device> Choice::default_devices() const {
    std::vector<Device> devices = devices_where(&Device::is_default);
    const Settings &settings = registry_.settings();
    for (Device &device : devices) {
        device.is_named = settings.boolean("devices.use_all");
    }
    if (settings.boolean("devices.gpu_only") && std::ranges::none_of(devices, &Device::is_gpu)) {
        devices = best_gpus();
        if (devices.empty()) {
            throw std::runtime_error(fmt::format(
                "devices.gpu_only is set (by {}), and no plugin offers a GPU{}; --device none runs "
                "on the CPU",
                settings.find("devices.gpu_only")->origin, reasons_for_no_gpu()));
        }
    }
    return devices;
}

std::vector<Device> Choice::devices_named(const std::string &word) const {
    if (means_cpu(word)) {
        return {best_cpu()};
    }
    if (const auto named = std::ranges::find(usable_, word, &Device::id); named != usable_.end()) {
        return {*named};
    }
    std::vector<Device> devices = word == "gpu" ? best_gpus() : devices_of_plugin(word);
    if (devices.empty()) {
        throw_no_such_device(word);
    }
    return devices;
}

// Software and hidden cards count only if the plugin has nothing else that could be meant.
std::vector<Device> Choice::devices_of_plugin(const std::string &name) const {
    std::vector<Device> devices;
    for (const Device &device : usable_) {
        if (lower_case(device.plugin_name) == name && !has_route_to(devices, device)) {
            devices.push_back(device);
        }
    }
    const auto is_software = [](const Device &device) {
        return device.info.kind == BP_KIND_SOFTWARE;
    };
    if (!std::ranges::all_of(devices, is_software)) {
        std::erase_if(devices, is_software);
    }
    if (!std::ranges::all_of(devices, &Device::is_hidden)) {
        std::erase_if(devices, std::mem_fn(&Device::is_hidden));
    }
    return devices;
}

std::vector<Device> Choice::best_gpus() const {
    const auto of_kind = [&](uint32_t kind) {
        return devices_where([&](const Device &device) {
            return device.info.kind == kind && device.same_as.empty() && !device.is_hidden;
        });
    };
    const std::vector<Device> discrete = of_kind(BP_KIND_GPU);
    return discrete.empty() ? of_kind(BP_KIND_INTEGRATED) : discrete;
}

Device Choice::best_cpu() const {
    for (const Device &device : usable_) {
        if (device.is_cpu() && device.same_as.empty()) {
            return device;
        }
    }
    std::vector<std::string> directories;
    for (const std::filesystem::path &directory : registry_.directories()) {
        directories.push_back(directory.string());
    }
    throw std::runtime_error(
        fmt::format("no plugin in {} offers a CPU device{}; --list-devices gives the reasons, and "
                    "--plugin-dir names another directory",
                    fmt::join(directories, " or "), failures_));
}

// A device that fails is an error if it was named. Otherwise the next best takes its place.
bool Choice::verify(const Device &device) {
    const std::optional<Verdict> failure = registry_.verify(device);
    if (!failure) {
        return true;
    }
    const std::string message =
        fmt::format("{} ({}) is refused: {}", device.id, device.plugin_name, failure->text());
    if (std::ranges::any_of(words_, [&](const std::string &word) {
            return word == device.id || word == lower_case(device.plugin_name);
        })) {
        throw std::runtime_error("--device: " + message);
    }
    log_warning(message);
    failures_ += fmt::format(" ({}: {})", device.id, failure->reason);
    usable_.erase(std::ranges::find(usable_, device.id, &Device::id));
    rank_devices(usable_);
    return false;
}

// Work that moves to the CPU in silence looks like a slow GPU.
void Choice::warn_of_unused_cards() const {
    for (const UnusedCard &card : unused_cards(registry_)) {
        if (!card.is_deliberate) {
            log_warning(card.text());
        }
    }
}

// Lists the verdicts of the plugins that gave no device, except for the CPU's variants, and then
// the cards that failed, are hidden or have no device.
std::string Choice::reasons_for_no_gpu() const {
    const std::string cpu_family = lower_case(best_cpu().info.family);
    std::string reasons;
    for (const auto &plugin : registry_.plugins()) {
        if (plugin->devices().empty() && !lower_case(plugin->name()).starts_with(cpu_family)) {
            reasons += fmt::format(" ({}: {})", plugin->name(), plugin->verdict().text());
        }
    }
    reasons += failures_;
    for (const Device &device : usable_) {
        if (device.is_hidden) {
            reasons += fmt::format(" ({}: hidden by {})", device.id, hiding_variable);
        }
    }
    for (const UnusedCard &card : unused_cards(registry_)) {
        reasons += fmt::format(" ({})", card.text());
    }
    return reasons;
}

void Choice::throw_no_such_device(const std::string &word) const {
    if (word == "gpu") {
        throw std::runtime_error(
            fmt::format("--device gpu: no plugin offers a GPU{}; --device none runs on the CPU",
                        reasons_for_no_gpu()));
    }
    // A plugin's ids are mostly its name and a number, so its verdict explains those too.
    const std::string family = family_of(word);
    std::vector<std::string> verdicts;
    bool has_devices = false;
    for (const auto &plugin : registry_.plugins()) {
        if (const std::string name = lower_case(plugin->name()); name == word || name == family) {
            has_devices = has_devices || !plugin->devices().empty();
            verdicts.push_back(fmt::format("the plugin {} offers no device: {}",
                                           plugin->path().stem().string(),
                                           plugin->verdict().text()));
        }
    }
    if (!verdicts.empty() && !has_devices) {
        throw std::runtime_error(fmt::format("--device {}: {}", word, fmt::join(verdicts, "; ")));
    }

    std::vector<std::string> choices;
    for (const Device &device : usable_) {
        choices.push_back(fmt::format("{} ({})", device.id, device.plugin_name));
    }
    choices.emplace_back("none");
    throw std::runtime_error(fmt::format("--device {}: there is no such device or plugin; choose "
                                         "from {}",
                                         word, fmt::join(choices, ", ")));
}

} // namespace

uint32_t wanted_kinds(std::string_view device_text) {
    const std::string text = lower_case(device_text);
    const bool names_one_cpu =
        text.find(',') == std::string::npos && (means_cpu(family_of(text)) || is_cpu_variant(text));
    return names_one_cpu ? uint32_t{BP_KIND_CPU} : all_device_kinds;
}

std::vector<Device> choose_devices(const Registry &registry, std::string_view device_text) {
    for (const auto &plugin : registry.plugins()) {
        if (plugin->verdict().is_fault()) {
            log_warning(fmt::format("going without {}: {}", plugin->path().string(),
                                    plugin->verdict().text()));
        }
    }
    return Choice(registry, device_text).make();
}

} // namespace backplane
