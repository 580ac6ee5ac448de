// Runs `host` with the CUDA plugin, one CPU plugin, and mock_driver.cpp ahead of any real driver.
#pragma once

#include "host_runs.hpp"
#include "tiny_model.hpp"

namespace backplane::test {

inline const Path mock_driver =
    build_path("test/lib/mock-cuda") / (is_windows ? "nvcuda.dll" : "libcuda.so.1");

struct MockMachine {
    MockMachine() { write_gguf(tiny_model(1 << 20), model); }

    void mock(const std::string &name, const std::string &value) {
        environment["MOCK_CUDA_" + name] = value;
    }

    // Puts a library in a folder of its own, and returns its path.
    Path install(const std::string &folder,
                 const std::string &bytes = read_file(mock_driver)) const {
        const Path path = directory / folder / mock_driver.filename();
        write_file(path, bytes);
        return path;
    }

    void find_first(const Path &library) { environment["LD_LIBRARY_PATH"] = library.parent_path(); }

    RunResult host(const Words &arguments) const {
        std::filesystem::remove(log);
        return run_host_with(plugins, arguments, {.environment = environment});
    }

    // Later flags override these. The mock's every token is "a".
    RunResult run(const Words &flags = {}) const {
        return host(joined(
            {"run", "-m", model, "-p", "once", "-n", "8", "-c", "256", "-t", "1", "--temp", "0"},
            flags));
    }

    nlohmann::json devices_used(const Words &flags = {}) const {
        return output_of(run(joined(flags, {"--json"})))["devices"];
    }

    std::vector<nlohmann::json> cards() const {
        const nlohmann::json listing = output_of(host({"--list-devices", "--json"}));
        std::vector<nlohmann::json> found;
        for (const nlohmann::json &device : listing["devices"]) {
            if (device["plugin"] == "cuda") {
                found.push_back(device);
            }
        }
        return found;
    }

    Words plugins = {plugin_path("cpu-baseline"), plugin_path("cuda")};
    TemporaryDirectory directory;
    Path model = directory / "model.gguf";
    Path log = directory / "driver.log";
    std::map<std::string, std::string> environment = {
        {"LD_LIBRARY_PATH", mock_driver.parent_path()},
        {"BACKPLANE_CUDA_SEARCH_PATH",
         is_windows ? mock_driver.parent_path() : directory / "nowhere"},
        {"BACKPLANE_PLUGINS_VERIFY", "false"}, // the mock computes nothing
        {"MOCK_CUDA_LOG", log}};
};

} // namespace backplane::test
