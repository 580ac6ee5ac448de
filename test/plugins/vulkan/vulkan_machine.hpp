// Runs `host` with the Vulkan plugin, one CPU plugin, and only the drivers that a test names.
#pragma once

#include "host_runs.hpp"
#include "registry.hpp"
#include "tiny_model.hpp"

namespace backplane::test {

struct VulkanMachine {
    VulkanMachine() { write_gguf(tiny_model(), model); }

    // Paths of manifests, separated by colons. Older loaders know only the second variable.
    void use_drivers(const std::string &manifests) {
        environment["VK_DRIVER_FILES"] = environment["VK_ICD_FILENAMES"] = manifests;
    }

    // For a test that loads the plugins into its own process.
    Registry open_registry() const {
        for (const auto &[name, value] : environment) {
            setenv(name.c_str(), value.c_str(), 1);
        }
        Settings settings;
        settings.assign("plugins.verify=false"); // the mock computes nothing
        return Registry(settings,
                        {.files = {plugins.begin(), plugins.end()}, .scan_directories = false});
    }

    RunResult host(const Words &arguments) const {
        return run_host_with(plugins, arguments,
                             {.environment = environment, .launcher = launcher});
    }

    // Later flags override these.
    RunResult run(const Words &flags = {}) const {
        return host(joined(
            {"run", "-m", model, "-p", "once", "-n", "8", "-t", "1", "--temp", "0", "--json"},
            flags));
    }

    nlohmann::json listing() const { return output_of(host({"--list-devices", "--json"})); }

    // Its entry in the listing, or null.
    nlohmann::json device(const std::string &id) const {
        const nlohmann::json devices = listing()["devices"];
        for (const nlohmann::json &entry : devices) {
            if (entry["id"] == id) {
                return entry;
            }
        }
        return nullptr;
    }

    TemporaryDirectory directory;
    std::filesystem::path model = directory / "model.gguf";
    Words plugins = {plugin_path("cpu-baseline"), plugin_path("vulkan")};
    Words launcher = {"env", "-u", "CUDA_VISIBLE_DEVICES"};

    // The desktop's layers and the loader's own sorting would change the order of devices.
    std::map<std::string, std::string> environment = {{"XDG_CACHE_HOME", directory / "cache"},
                                                      {"VK_LOADER_LAYERS_DISABLE", "~implicit~"},
                                                      {"VK_LOADER_DISABLE_SELECT", "1"},
                                                      {"NODEVICE_SELECT", "1"}};
};

} // namespace backplane::test
