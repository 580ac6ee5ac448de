#include <algorithm>
#include <cstdlib>
#include <optional>

#include <fmt/core.h>
#include <fmt/format.h>

#include "pci_names.hpp"
#include "plugin_names.hpp"
#include "words.hpp"

namespace backplane {
namespace {

bool is_cuda(const Device &device) {
    return std::string_view(device.info.family) == "cuda";
}

bool is_nvidia(const Device &device) {
    const std::string vendor = property_of(device, "vendor_id");
    return vendor.empty() ? is_cuda(device) : vendor == "0x10de";
}

// Returns the number that CUDA gives a card, as long as the machine's cards are equally fast.
size_t place_on_the_bus(const Device &card, std::span<const Device> all) {
    return std::ranges::count_if(all, [&](const Device &other) {
        return other.same_as.empty() && is_nvidia(other) &&
               std::pair(pci_address(other.info), other.id) <
                   std::pair(pci_address(card.info), card.id);
    });
}

// An entry is a card's number or the start of its UUID. As for CUDA, any other ends the list.
std::vector<std::string> entries_of(std::string_view list) {
    std::vector<std::string> entries;
    for (std::string entry : split_list(lower_case(list), ',')) {
        std::erase(entry, ' ');
        if (entry.starts_with("gpu-") || entry.starts_with("mig-")) {
            std::erase(entry, '-');
        } else if (entry.find_first_not_of("0123456789") != std::string::npos) {
            break;
        }
        entries.push_back(entry);
    }
    return entries;
}

namespace fs = std::filesystem;

// These names serve only for advice. Nothing that the host does depends on them.
struct Maker {
    uint32_t vendor_id;
    const char *name;
    const char *plugin;
    const char *kernel_driver;
    const char *needs; // besides the plugin
};

constexpr const char *mesa = "a Vulkan driver (on Debian, mesa-vulkan-drivers)";
constexpr Maker nvidia = {0x10de, "NVIDIA", "cuda", "NVIDIA's driver", "NVIDIA's driver"};
constexpr Maker makers[] = {nvidia,
                            {0x1002, "AMD", "vulkan", "the module amdgpu and its firmware", mesa},
                            {0x8086, "Intel", "vulkan", "the module i915 or xe", mesa}};

// Servers and virtual machines have display adapters of other makers, which compute nothing.
const Maker *maker_of(const KernelCard &card) {
    const Maker *maker = std::ranges::find(makers, card.vendor_id, &Maker::vendor_id);
    return maker == std::end(makers) ? nullptr : maker;
}

// A driver need not tell a card's address. Then its device may be any card of the same maker.
bool is_reached(const KernelCard &card, const std::vector<Device> &devices) {
    return std::ranges::any_of(devices, [&](const Device &device) {
        if (device.info.pci_address) {
            return pci_address(device.info) == card.address;
        }
        const std::string vendor = property_of(device, "vendor_id");
        const bool is_its_kind =
            device.is_gpu() || (card.is_accelerator && device.info.kind == BP_KIND_ACCELERATOR);
        return is_its_kind && (vendor.empty() || card.vendor_id == 0 ||
                               vendor == fmt::format("{:#06x}", card.vendor_id));
    });
}

struct Advice {
    std::string reason;
    std::string hint;
    bool is_deliberate = false;
};

std::optional<Advice> about_kernel_driver(const KernelCard &card, const Maker &maker) {
    if (card.kernel_driver.empty()) {
        return Advice{"no kernel driver is bound to it",
                      fmt::format("install {}, and reboot", maker.kernel_driver)};
    }
    if (card.kernel_driver == "vfio-pci" || card.kernel_driver == "pci-stub") {
        return Advice{"it is set aside for virtual machines",
                      fmt::format("to use it here, bind {} to it", maker.kernel_driver), true};
    }
    if (card.kernel_driver == "nouveau") {
        return Advice{"its kernel driver is nouveau, which cannot run CUDA",
                      "install NVIDIA's driver and reboot; or use the plugin vulkan with NVK, "
                      "from Mesa 24.1 or later"};
    }
    return std::nullopt;
}

std::optional<Advice> about_node(const fs::path &node) {
    const std::error_code error = node.empty() ? std::error_code() : access_error(node);
    if (error == std::errc::permission_denied) {
        return Advice{fmt::format("this user may not open {}", node.string()),
                      "join the group that owns it, usually `render` or `video`, and log in again"};
    }
    if (error) {
        return Advice{fmt::format("{} cannot be opened ({})", node.string(), error.message()),
                      "to use the card in a container or sandbox, pass that file in", true};
    }
    return std::nullopt;
}

// Of several builds, one that has devices says the most.
const LoadedPlugin *plugin_called(std::string_view name, const Registry &registry) {
    const LoadedPlugin *found = nullptr;
    for (const auto &plugin : registry.plugins()) {
        if (plugin->name() == name && (!found || !plugin->devices().empty())) {
            found = plugin.get();
        }
    }
    return found;
}

Advice diagnose(const KernelCard &card, const Maker &maker, const Registry &registry,
                const fs::path &root) {
    if (const auto advice = about_kernel_driver(card, maker)) {
        return *advice;
    }
    const bool by_nvidia = maker.vendor_id == nvidia.vendor_id;
    if (by_nvidia && std::getenv(hiding_variable)) {
        return {fmt::format("{} is set, and may hide it", hiding_variable),
                "to use the card, add it to that list", true};
    }
    const auto closed = about_node(by_nvidia ? root / "dev/nvidiactl" : card.render_node);
    const LoadedPlugin *plugin = plugin_called(maker.plugin, registry);
    if (!plugin) {
        return {"no plugin for it is installed",
                fmt::format("install the plugin {0} ({0}.so), which needs {1}", maker.plugin,
                            maker.needs),
                closed && closed->is_deliberate};
    }
    const Verdict &verdict = plugin->verdict();
    if (closed && verdict.status != PluginStatus::disabled) {
        return *closed;
    }
    if (!plugin->devices().empty()) {
        return {fmt::format("the plugin {} has devices, but not this one", maker.plugin),
                fmt::format("install or update {}, and check that this job or container was given "
                            "the card",
                            maker.needs)};
    }
    return {fmt::format("the plugin {} has the status {} ({})", maker.plugin,
                        status_name(verdict.status), verdict.reason),
            verdict.hint, verdict.status == PluginStatus::disabled};
}

// Only NVIDIA's accelerators take a plugin of ours. Many laptops have another, unasked for, so a
// run does not warn of those.
std::optional<Advice> advise(const KernelCard &card, const Registry &registry,
                             const fs::path &root) {
    if (card.is_accelerator && card.vendor_id != nvidia.vendor_id) {
        return Advice{"no installed plugin serves this kind of accelerator",
                      "its maker may offer a plugin for it", true};
    }
    const Maker *maker = maker_of(card);
    return maker ? diagnose(card, *maker, registry, root) : about_node(card.render_node);
}

std::string describe(const KernelCard &card, const fs::path &root) {
    const char *kind = card.is_accelerator ? "accelerator" : "GPU";
    if (card.vendor_id == 0) {
        return kind;
    }
    const PciNames names = find_pci_names(card, root);
    const Maker *maker = maker_of(card);
    const std::string vendor = maker ? maker->name : names.vendor;
    return fmt::format("{}{}{} {:04x}:{:04x}", vendor, vendor.empty() ? "" : " ",
                       names.product.empty() ? kind : names.product, card.vendor_id,
                       card.device_id);
}

} // namespace

bool is_cpu_variant(std::string_view plugin_name) {
    return plugin_name.starts_with("cpu-");
}

bool is_advised_by_card(std::string_view plugin_name) {
    return std::ranges::count(makers, plugin_name, &Maker::plugin) != 0;
}

bool is_hidden(const Device &device, std::span<const Device> all) {
    const char *list = std::getenv(hiding_variable);
    const Device &card =
        device.same_as.empty() ? device : *std::ranges::find(all, device.same_as, &Device::id);
    if (!list || is_cuda(card) || !is_nvidia(card)) {
        return false;
    }

    // Where CUDA has found a card for every entry, nothing is left to work out.
    const std::vector<std::string> entries = entries_of(list);
    if (std::ranges::count_if(all, is_cuda) >= std::ssize(entries)) {
        return true;
    }
    const std::string number = std::to_string(place_on_the_bus(card, all));
    const std::string uuid = fmt::format("gpu{:02x}", fmt::join(card.info.uuid, ""));
    return std::ranges::none_of(entries, [&](const std::string &entry) {
        return entry == number || (entry.starts_with("gpu") && uuid.starts_with(entry));
    });
}

std::string UnusedCard::text() const {
    return fmt::format("the {} at {} is not used: {}; {}", description, address, reason, hint);
}

std::vector<UnusedCard> unused_cards(const Registry &registry) {
    const std::string given_root = registry.settings().variable("BACKPLANE_SYSROOT");
    const fs::path root = given_root.empty() ? "/" : given_root;

    std::vector<UnusedCard> cards;
    for (const KernelCard &card : kernel_cards(root)) {
        if (is_reached(card, registry.devices())) {
            continue;
        }
        if (const std::optional<Advice> advice = advise(card, registry, root)) {
            cards.push_back({card.address, describe(card, root), card.kernel_driver, advice->reason,
                             advice->hint, advice->is_deliberate});
        }
    }
    return cards;
}

} // namespace backplane
