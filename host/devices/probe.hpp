// Tries a plugin in a short-lived child. That proves that it does no harm, and tells what to expect
// of it. A device that is listed or used comes from this process's own call.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plugin_source.hpp"
#include "probe_memory.hpp"
#include "settings.hpp"
#include "verdict.hpp"

namespace backplane {

class Probe {
public:
    // Returns once the child is gone, and has let go of the hardware. With `device`, the child also
    // has that one of the plugin's devices compute the known answer. Where no child can or may
    // start, no harm is known.
    Probe(const PluginSource &source, const Settings &settings, uint32_t wanted_kinds,
          std::optional<size_t> device = {});

    const std::optional<Verdict> &harm() const { return harm_; }

    // Of the devices that it offered there, if that is known.
    const std::optional<std::vector<std::string>> &sketches() const { return sketches_; }

    // The same work has gone well in this process, so the outcome may be remembered.
    void confirm() const { memory_.keep(); }

private:
    // Throws std::runtime_error if the helper never gets as far as the plugin.
    std::optional<Verdict> run_helper(const std::string &name, const Settings &settings);

    std::vector<std::string> arguments_;
    ProbeMemory memory_;
    std::optional<Verdict> harm_;
    std::optional<std::vector<std::string>> sketches_;
};

} // namespace backplane
