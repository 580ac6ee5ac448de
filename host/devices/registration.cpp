#include "registration.hpp"

#include <cstdlib>
#include <span>
#include <utility>

#include "plugin_defects.hpp"
#include "shared_library.hpp"

namespace backplane {
namespace {

Registration &owner(const bp_host *host) {
    return *static_cast<Registration *>(host->context);
}

} // namespace

Registration::Registration(const PluginSource &source, HostServices services)
    : name_(source.name()), services_(std::move(services)),
      host_{.struct_size = sizeof(bp_host),
            .abi_major = BP_ABI_MAJOR,
            .abi_minor = BP_ABI_MINOR,
            .wanted_kinds = services_.wanted_kinds,
            .context = this,
            .log = log,
            .setting = setting,
            .explain = explain,
            .extension = [](const bp_host *, const char *) -> const void * { return nullptr; }} {
    verdict_ = source.entry ? adopt(source.entry(&host_)) : load(source);
}

Registration::~Registration() {
    if (table_.shutdown) {
        table_.shutdown();
    }
}

Verdict Registration::load(const PluginSource &source) {
    std::optional<SharedLibrary> library;
    try {
        library.emplace(source.path);
    } catch (const LoaderError &error) {
        return {PluginStatus::invalid, std::string("it cannot be loaded: ") + error.what(),
                "install the plugin again with the libraries that it needs, or remove it"};
    }
    services_.loaded();
    auto *entry = reinterpret_cast<bp_plugin_reg_fn *>(library->symbol(BP_PLUGIN_ENTRY_SYMBOL));
    const bp_plugin *offered = entry ? entry(&host_) : nullptr;
    if (!offered) {
        library->unload();
    }
    return entry ? adopt(offered) : verdict_without_entry();
}

Verdict Registration::adopt(const bp_plugin *offered) {
    if (!offered) {
        return explained(PluginStatus::declined, "it returned NULL, and gave no reason");
    }
    if (const auto defect = defect_of(offered)) {
        return *defect;
    }
    table_ = at_our_size(*offered);
    if (table_.name && *table_.name) {
        name_ = table_.name;
    }
    if (table_.device_count == 0) {
        return explained(PluginStatus::no_devices, "it found no device");
    }
    for (const bp_device *device : std::span(table_.devices, table_.device_count)) {
        if (device->kind & host_.wanted_kinds) {
            devices_.push_back({.plugin_name = name_,
                                .plugin = &table_,
                                .info = at_our_size(*device),
                                .handle = device});
            // A plugin of ABI 1.0 makes this claim with a property.
            if (uint32_t &tokens = devices_.back().info.invariant_tokens; tokens == 0) {
                const std::string claim = property_of(devices_.back(), "invariant_tokens");
                tokens = static_cast<uint32_t>(std::strtoul(claim.c_str(), nullptr, 10));
            }
        }
    }
    if (devices_.empty()) {
        return {PluginStatus::no_devices, "it has no device of the kind that was asked for"};
    }
    return {PluginStatus::active};
}

Verdict Registration::explained(PluginStatus status, const char *default_reason) {
    const std::lock_guard lock(mutex_);
    if (explanation_.reason.empty()) {
        return {status, default_reason, "the plugin's own manual may say what it needs"};
    }
    return {status, explanation_.reason, explanation_.hint};
}

void Registration::log(const bp_host *host, uint32_t level, const char *message) noexcept {
    owner(host).services_.log(level, message ? message : "");
}

const char *Registration::setting(const bp_host *host, const char *key) noexcept {
    if (!key) {
        return nullptr;
    }
    Registration &self = owner(host);
    const std::lock_guard lock(self.mutex_);
    const auto [lent, is_new] = self.lent_settings_.try_emplace(key);
    if (is_new) {
        lent->second = self.services_.setting(key);
    }
    return lent->second ? lent->second->c_str() : nullptr;
}

void Registration::explain(const bp_host *host, const char *reason, const char *hint) noexcept {
    Registration &self = owner(host);
    const std::lock_guard lock(self.mutex_);
    self.explanation_.reason = reason ? reason : "";
    self.explanation_.hint = hint ? hint : "";
}

} // namespace backplane
