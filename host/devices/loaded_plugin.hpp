// Examines one plugin, probes it, asks for its devices under a time limit, and judges it.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "device.hpp"
#include "plugin_source.hpp"
#include "settings.hpp"
#include "verdict.hpp"

namespace backplane {

class Probe;
class Registration;
class SketchedDevices;

// Whatever the plugin or its file does wrong gives a verdict, not an exception.
class LoadedPlugin {
public:
    LoadedPlugin(PluginSource source, Settings settings, uint32_t wanted_kinds);
    ~LoadedPlugin();

    // Call these in this order. `probe` may run beside the probes of other plugins.
    void probe();
    void load();

    // Returns whether the plugin passed its probe and is not loaded yet.
    bool is_waiting() const { return is_waiting_; }

    // Returns whether its probe has quietly found nothing, or only the processor.
    bool needs_no_card() const;

    // Returns the devices or, while the plugin waits, those of its probe, which can only be ranked.
    const std::vector<Device> &expected_devices() const;

    // Call this in place of `load`.
    void leave_unloaded();

    // The path of a plugin that is linked in is only its name.
    const std::filesystem::path &path() const { return source_.path; }
    // The name comes from the file's if the plugin never gave its own.
    const std::string &name() const { return name_; }

    const Verdict &verdict() const { return verdict_; }
    void set_verdict(Verdict verdict) { verdict_ = std::move(verdict); }
    bool is_active() const { return !is_waiting_ && verdict_.status == PluginStatus::active; }

    // These devices have no ids, since the registry gives those.
    const std::vector<Device> &devices() const { return devices_; }
    bool offers(const Device &device) const;
    void withdraw(const Device &device);
    void withdraw_all(Verdict verdict);

    // Returns the warnings that it gave while it registered. They are held back until it is known
    // that no other build of it works. Later ones are shown at once.
    std::vector<std::string> take_warnings();
    bool has_warned() const { return has_warned_; }

    // Has the device compute the known answer, once, and says what is wrong with it, if anything.
    // May be called from any thread.
    std::optional<Verdict> verify(const Device &device) const;

private:
    class Log;

    bool is_disabled_as(const std::string &name) const;
    std::optional<Verdict> compute_known_answer(const Device &device) const;

    PluginSource source_;
    Settings settings_;
    uint32_t wanted_kinds_;
    std::string name_;
    Verdict verdict_;
    std::vector<Device> devices_;
    std::unique_ptr<Probe> probe_;
    std::unique_ptr<SketchedDevices> sketched_;
    bool is_waiting_ = false;
    bool has_warned_ = false;

    // A thread that hangs in the plugin, and may yet come back, shares this.
    std::shared_ptr<Log> log_;
    std::shared_ptr<Registration> registration_;

    mutable std::mutex mutex_; // guards the answers
    mutable std::map<const bp_device *, std::optional<Verdict>> answers_;
};

} // namespace backplane
