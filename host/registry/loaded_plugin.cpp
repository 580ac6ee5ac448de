#include "loaded_plugin.hpp"

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>

#include <fmt/core.h>

#include "backplane/helpers.h"
#include "log.hpp"
#include "shared_library.hpp"

namespace backplane {
namespace {

LoadedPlugin &owner(const bp_host *host) {
    return *static_cast<LoadedPlugin *>(host->context);
}

// An older plugin's struct is shorter than ours, and a newer one's longer.
template <typename Struct>
Struct at_our_size(const Struct &theirs) {
    Struct ours{};
    std::memcpy(&ours, &theirs, std::min<size_t>(theirs.struct_size, sizeof ours));
    return ours;
}

// The name of a field that must be set and is not, or null.
const char *missing_field(const bp_plugin &table) {
    const std::pair<const char *, bool> fields[] = {
        {"name", table.name && *table.name},
        {"devices", table.devices},
        {"supports", table.supports},
        {"open_session", table.open_session},
        {"close_session", table.close_session},
        {"create_weight", table.create_weight},
        {"destroy_weight", table.destroy_weight},
        {"destroy_cache", table.destroy_cache || !table.create_cache},
        {"copy_page", table.copy_page || !table.create_cache},
        {"compile", table.compile},
        {"destroy_program", table.destroy_program},
        {"submit", table.submit},
    };
    for (const auto &[name, is_set] : fields) {
        if (!is_set) {
            return name;
        }
    }
    return nullptr;
}

bool describes_itself(const bp_device *device) {
    return device && BP_HAS_FIELD(bp_device, device, description) && device->family &&
           device->description;
}

Verdict malformed(std::string reason) {
    return {PluginStatus::invalid, std::move(reason), "report this to the plugin's author"};
}

} // namespace

std::string_view status_name(PluginStatus status) {
    switch (status) {
    case PluginStatus::active:
        return "active";
    case PluginStatus::superseded:
        return "superseded";
    case PluginStatus::no_devices:
        return "no-devices";
    case PluginStatus::declined:
        return "declined";
    case PluginStatus::invalid:
        return "invalid";
    case PluginStatus::incompatible:
        return "incompatible";
    }
    return "unknown";
}

LoadedPlugin::LoadedPlugin(std::filesystem::path path, Settings settings, uint32_t wanted_kinds)
    : path_(std::move(path)), name_(path_.stem().string()), settings_(std::move(settings)),
      host_{.struct_size = sizeof(bp_host),
            .abi_major = BP_ABI_MAJOR,
            .abi_minor = BP_ABI_MINOR,
            .wanted_kinds = wanted_kinds,
            .context = this,
            .log = log,
            .setting = setting,
            .explain = explain,
            .extension = [](const bp_host *, const char *) -> const void * { return nullptr; }} {
    verdict_ = load();
}

LoadedPlugin::~LoadedPlugin() {
    if (table_.shutdown) {
        table_.shutdown();
    }
}

Verdict LoadedPlugin::load() {
    // The loader would wait for ever on a pipe.
    if (std::error_code ignored; !std::filesystem::is_regular_file(path_, ignored)) {
        return {PluginStatus::invalid, "there is no file at this path", "name a plugin's .so file"};
    }
    std::optional<SharedLibrary> library;
    try {
        library.emplace(path_);
    } catch (const std::runtime_error &error) {
        return {PluginStatus::invalid, fmt::format("it cannot be loaded: {}", error.what()),
                "install the plugin again with the libraries that it needs, or remove it"};
    }
    auto *entry = reinterpret_cast<bp_plugin_reg_fn *>(library->symbol(BP_PLUGIN_ENTRY_SYMBOL));
    if (!entry) {
        library->unload();
        return {PluginStatus::invalid, "it does not export " BP_PLUGIN_ENTRY_SYMBOL,
                "if it is no plugin, move it out of the plugin directory"};
    }
    const bp_plugin *offered = entry(&host_);
    if (!offered) {
        library->unload();
        return explained(PluginStatus::declined, "it gave no reason");
    }
    return adopt(*offered);
}

Verdict LoadedPlugin::adopt(const bp_plugin &offered) {
    if (offered.abi_major != BP_ABI_MAJOR) {
        return {PluginStatus::incompatible,
                fmt::format("it was built for ABI {}.{}, and this host has ABI {}.{}",
                            offered.abi_major, offered.abi_minor, BP_ABI_MAJOR, BP_ABI_MINOR),
                fmt::format("install a build of it for ABI {}", BP_ABI_MAJOR)};
    }
    if (!BP_HAS_FIELD(bp_plugin, &offered, submit)) {
        return malformed(fmt::format("its table has {} bytes, too few for the functions that every "
                                     "plugin needs",
                                     offered.struct_size));
    }
    table_ = at_our_size(offered);
    if (table_.name && *table_.name) {
        name_ = table_.name;
    }
    if (table_.device_count == 0) {
        return explained(PluginStatus::no_devices, "it found no device");
    }
    if (const char *field = missing_field(table_)) {
        return malformed(fmt::format("its table lacks `{}`", field));
    }

    const std::span offered_devices(table_.devices, table_.device_count);
    if (!std::ranges::all_of(offered_devices, describes_itself)) {
        return malformed("one of its devices lacks a family or a description");
    }
    for (const bp_device *device : offered_devices) {
        if (device->kind & host_.wanted_kinds) {
            devices_.push_back({.plugin_name = name_,
                                .plugin = &table_,
                                .info = at_our_size(*device),
                                .handle = device});
        }
    }
    if (devices_.empty()) {
        return {PluginStatus::no_devices, "it has no device of the kind that was asked for"};
    }
    return {PluginStatus::active};
}

Verdict LoadedPlugin::explained(PluginStatus status, const char *default_reason) {
    const std::lock_guard lock(mutex_);
    return {status, explanation_.reason.empty() ? default_reason : explanation_.reason,
            explanation_.hint};
}

void LoadedPlugin::log(const bp_host *host, uint32_t level, const char *message) noexcept {
    // The file's name, unlike the plugin's, is known before the plugin runs.
    const std::string line =
        fmt::format("{}: {}", owner(host).path_.stem().string(), message ? message : "");
    if (level == BP_LOG_WARNING) {
        log_warning(line);
    } else {
        log_verbose(line);
    }
}

const char *LoadedPlugin::setting(const bp_host *host, const char *key) noexcept {
    LoadedPlugin &self = owner(host);
    const std::optional<Setting> found = key ? self.settings_.find(key) : std::nullopt;
    if (!found) {
        return nullptr;
    }
    const std::lock_guard lock(self.mutex_);
    return self.lent_settings_.try_emplace(key, found->text).first->second.c_str();
}

void LoadedPlugin::explain(const bp_host *host, const char *reason, const char *hint) noexcept {
    LoadedPlugin &self = owner(host);
    const std::lock_guard lock(self.mutex_);
    self.explanation_.reason = reason ? reason : "";
    self.explanation_.hint = hint ? hint : "";
}

} // namespace backplane
