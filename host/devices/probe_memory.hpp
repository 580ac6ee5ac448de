// Remembers that a plugin did no harm, and what it offered. So a GPU's driver starts once a run,
// not twice, and the processor's plugins need no child.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "settings.hpp"

namespace backplane {

struct ProbeFindings {
    // Of the plugin's devices. Unknown if it gave a warning, which only its own call can show.
    std::optional<std::vector<std::string>> sketches;

    // What the outcome rests on, besides the boot, the environment and the installed drivers.
    std::vector<std::string> setting_keys;
    std::vector<std::string> libraries; // the plugin, its driver, and all that they load
};

class ProbeMemory {
public:
    // For the probe with these arguments. A cache that cannot be used remembers nothing.
    ProbeMemory(const Settings &settings, const std::vector<std::string> &arguments);

    // The good outcome that is on record, if nothing has changed since. The record is taken out, so
    // that a plugin which kills this process all the same is probed the next time.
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

} // namespace backplane
