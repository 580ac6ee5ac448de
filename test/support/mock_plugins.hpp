// A plugin directory that a test fills with copies of mock_plugin.cpp.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "registry.hpp"
#include "test_files.hpp"

namespace backplane::test {

struct MockPlugins {
    // The mocks only multiply, which would never pay.
    MockPlugins() { set("devices.use_all", "true"); }

    void add(const std::string &name, uint32_t kind,
             const std::map<std::string, std::string> &claims = {}) {
        std::filesystem::copy_file(build_path("test/lib/mock-plugin.so"),
                                   directory / native_name(name + ".so"));
        set(name + ".kind", std::to_string(kind));
        for (const auto &[key, value] : claims) {
            set(name + "." + key, value);
        }
    }

    void set(const std::string &key, const std::string &value) {
        settings.assign(key + "=" + value);
        flags.insert(flags.end(), {"--set", key + "=" + value});
    }

    Registry open(uint32_t kinds = all_device_kinds) const {
        return Registry(settings, {.directories = {directory.path()}, .wanted_kinds = kinds});
    }

    TemporaryDirectory directory;
    Settings settings;
    std::vector<std::string> flags = {"--plugin-dir", directory.path()}; // the same, for `host`
};

} // namespace backplane::test
