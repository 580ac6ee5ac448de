// Runs of `host` that give the same results whatever devices the machine has.
#pragma once

#include <nlohmann/json.hpp>

#include "testing.hpp"

namespace backplane::test {

using Words = std::vector<std::string>;

inline Words joined(Words first, const Words &second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
}

inline const Words cpu_plugins = {plugin_path("cpu-baseline"), plugin_path("cpu-avx2"),
                                  plugin_path("cpu-avx512")};

// With these plugins and no others, so that no GPU driver is opened.
inline RunResult run_host_with(const Words &plugins, const Words &arguments,
                               const RunOptions &options = {}) {
    const TemporaryDirectory directory;
    for (const std::filesystem::path plugin : plugins) {
        link_file(plugin, directory.path() / plugin.filename());
    }
    return run_host(joined(arguments, {"--plugin-dir", directory.path()}), options);
}

// Of a run that must have succeeded.
inline nlohmann::json output_of(const RunResult &result) {
    INFO(result.err);
    REQUIRE(result.status == 0);
    return nlohmann::json::parse(result.out);
}

// The trained model of the test data, and what other programs made of it.
struct Stories {
    Stories() {
        const auto all = nlohmann::json::parse(read_file(data_path("expected.json")));
        for (const nlohmann::json &entry : all.at("models")) {
            if (entry.at("path") == name) {
                expected = entry;
            }
        }
    }

    // Asks for the tokens of `expected`, as JSON.
    Words command() const {
        return {"run",
                "-m",
                data_path(name),
                "-p",
                expected.at("prompt"),
                "-n",
                std::to_string(expected.at("expected_ids").size()),
                "--temp",
                "0",
                "--json"};
    }

    static constexpr const char *name = "models/stories260K-f32.gguf";
    nlohmann::json expected;
};

} // namespace backplane::test
