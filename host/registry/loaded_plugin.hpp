// One plugin file: opened, asked for its devices, and judged.
#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "device.hpp"
#include "settings.hpp"

namespace backplane {

enum class PluginStatus {
    active,
    superseded,   // another plugin serves the same hardware better, or has the same name
    no_devices,   // it registered, with none
    declined,     // it returned NULL
    invalid,      // the file or its table is not that of a plugin
    incompatible, // it was built for another major version of the ABI
};

// "active", "no-devices", ...
std::string_view status_name(PluginStatus status);

struct Verdict {
    PluginStatus status = PluginStatus::active;
    std::string reason;
    std::string hint; // what the user can do, if anything

    std::string text() const { return hint.empty() ? reason : reason + "; " + hint; }
};

class LoadedPlugin {
public:
    // A file that is no usable plugin gives a verdict, not an exception.
    LoadedPlugin(std::filesystem::path path, Settings settings, uint32_t wanted_kinds);
    ~LoadedPlugin();
    LoadedPlugin(const LoadedPlugin &) = delete;
    LoadedPlugin &operator=(const LoadedPlugin &) = delete;

    const std::filesystem::path &path() const { return path_; }

    // The file's stem, if the plugin never got to say.
    const std::string &name() const { return name_; }

    const Verdict &verdict() const { return verdict_; }
    void set_verdict(Verdict verdict) { verdict_ = std::move(verdict); }
    bool is_active() const { return verdict_.status == PluginStatus::active; }

    // Without ids: the registry gives those.
    const std::vector<Device> &devices() const { return devices_; }
    void withdraw_devices() { devices_.clear(); }

private:
    Verdict load();
    Verdict adopt(const bp_plugin &offered);
    Verdict explained(PluginStatus status, const char *default_reason);

    // What bp_host offers.
    static void log(const bp_host *host, uint32_t level, const char *message) noexcept;
    static const char *setting(const bp_host *host, const char *key) noexcept;
    static void explain(const bp_host *host, const char *reason, const char *hint) noexcept;

    std::filesystem::path path_;
    std::string name_;
    Settings settings_;
    bp_host host_;
    bp_plugin table_{};
    std::vector<Device> devices_;
    Verdict verdict_;

    std::mutex mutex_; // the plugin may call from any thread; guards the rest
    std::map<std::string, std::string> lent_settings_;
    Verdict explanation_;
};

} // namespace backplane
