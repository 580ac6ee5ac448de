// Makes one call of a plugin's entry point, in this process and with no protection, and what came
// of it.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "device.hpp"
#include "plugin_source.hpp"
#include "verdict.hpp"

namespace backplane {

// These functions implement bp_host. The plugin may call them from any thread.
struct HostServices {
    uint32_t wanted_kinds = all_device_kinds;
    std::function<std::optional<std::string>(const std::string &key)> setting;
    std::function<void(uint32_t level, const std::string &message)> log;
    std::function<void()> loaded = [] {}; // the file's constructors have run
};

class Registration {
public:
    // A file that is no usable plugin gives a verdict. What the plugin throws passes through.
    Registration(const PluginSource &source, HostServices services);
    ~Registration(); // shuts the plugin down
    Registration(const Registration &) = delete;
    Registration &operator=(const Registration &) = delete;

    const std::string &name() const { return name_; }
    const Verdict &verdict() const { return verdict_; }

    // Returns the devices of the wanted kinds, without ids.
    const std::vector<Device> &devices() const { return devices_; }

private:
    Verdict load(const PluginSource &source);
    Verdict adopt(const bp_plugin *offered);
    Verdict explained(PluginStatus status, const char *default_reason);

    static void log(const bp_host *host, uint32_t level, const char *message) noexcept;
    static const char *setting(const bp_host *host, const char *key) noexcept;
    static void explain(const bp_host *host, const char *reason, const char *hint) noexcept;

    std::string name_;
    HostServices services_;
    bp_host host_;
    bp_plugin table_{};
    std::vector<Device> devices_;
    Verdict verdict_;

    std::mutex mutex_; // guards the rest
    std::map<std::string, std::optional<std::string>> lent_settings_;
    Verdict explanation_;
};

} // namespace backplane
