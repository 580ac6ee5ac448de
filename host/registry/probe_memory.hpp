// Remembers that a slow plugin did no harm, so that a GPU's driver starts once a run, not twice.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "settings.hpp"

namespace backplane {

// What an outcome rests on, besides the boot, the environment and the loader's search path.
struct ProbeGrounds {
    std::vector<std::string> setting_keys;
    std::vector<std::string> libraries; // the plugin, its driver, and all that they load
};

class ProbeMemory {
public:
    // For the probe with these arguments. A cache that cannot be used remembers nothing.
    ProbeMemory(const Settings &settings, const std::vector<std::string> &arguments);

    // Whether a good outcome is on record, and nothing has changed since. The record is taken out,
    // so that a plugin which kills this process all the same is probed the next time.
    bool take();

    void note(const ProbeGrounds &grounds);

    // Stores what was taken or noted, once the plugin has worked in this process too.
    void keep() const;

private:
    std::string record_of(const ProbeGrounds &grounds) const;

    const Settings &settings_;
    std::filesystem::path file_;
    std::string record_;
};

} // namespace backplane
