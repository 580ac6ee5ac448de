// Tries a plugin in a short-lived child. That proves that it does no harm, and tells what to expect
// of it. A device that is listed or used comes from this process's own call.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "plugin_source.hpp"
#include "settings.hpp"
#include "verdict.hpp"

namespace backplane {

struct ProbeFindings {
    // These describe the plugin's devices. They are unknown if it gave a warning, which only a call
    // in this process can show.
    std::optional<std::vector<std::string>> sketches;

    // The outcome depends on these, and on the boot, the environment and the installed drivers.
    std::vector<std::string> setting_keys;
    std::vector<std::string> libraries; // the plugin, its driver, and all that they load
};

// Remembers that a plugin did no harm, and what it offered. So a GPU's driver starts only once in
// a run, and the CPU's plugins need no child.
class ProbeCache {
public:
    // Serves the probe with these arguments. A cache that cannot be used remembers nothing.
    ProbeCache(const Settings &settings, const std::vector<std::string> &arguments);

    // Returns the good outcome that is on record, if nothing has changed since. The record is taken
    // out, so that a plugin which kills this process all the same is probed the next time.
    std::optional<ProbeFindings> take();

    void note(const ProbeFindings &findings);

    // Stores what was taken or noted, once the plugin has worked in this process too.
    void keep() const;

private:
    std::string record_of(const ProbeFindings &findings) const;

    const Settings &settings_;
    std::filesystem::path file_;
    std::string record_;
};

class Probe {
public:
    // Returns once the child is gone, and has let go of the hardware. With `device`, the child also
    // has that one of the plugin's devices compute the known answer. Where no child can or may
    // start, no harm is known.
    Probe(const PluginSource &source, const Settings &settings, uint32_t wanted_kinds,
          std::optional<size_t> device = {});

    const std::optional<Verdict> &harm() const { return harm_; }

    // Returns the sketches of the devices that the plugin offered in the child, if they are known.
    const std::optional<std::vector<std::string>> &sketches() const { return sketches_; }

    // The same work has gone well in this process, so the outcome may be remembered.
    void confirm() const { cache_.keep(); }

private:
    // Throws std::runtime_error if the helper never gets as far as the plugin.
    std::optional<Verdict> run_helper(const std::string &name, const Settings &settings);

    std::vector<std::string> arguments_;
    ProbeCache cache_;
    std::optional<Verdict> harm_;
    std::optional<std::vector<std::string>> sketches_;
};

} // namespace backplane
