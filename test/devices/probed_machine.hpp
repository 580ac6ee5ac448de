// Runs of `host` with a directory of faulty plugins.
#pragma once

#include <iterator>
#include <sstream>

#include "host_runs.hpp"
#include "mock_plugins.hpp"
#include "tiny_model.hpp"

namespace backplane::test {

inline const Path mock = build_path("test/lib/mock-plugin.so");

// The plugins of a listing.
inline nlohmann::json by_stem(const nlohmann::json &listing) {
    nlohmann::json found;
    for (const nlohmann::json &plugin : listing["plugins"]) {
        found[std::filesystem::path(plugin["path"].get<std::string>()).stem().string()] = plugin;
    }
    return found;
}

// A directory with cpu-baseline in it, and a model.
struct Machine : MockPlugins {
    Machine() {
        link_file(plugin_path("cpu-baseline"), directory / native_name("cpu-baseline.so"));
        write_gguf(tiny_model(), scratch / "tiny.gguf");
    }

    void add_faulty(const std::string &fault) {
        add(fault, BP_KIND_ACCELERATOR, {{"fault", fault}, {"journal", scratch / fault}});
    }

    // A copy of the mock with one byte changed.
    void add_patched(const std::string &file, size_t offset, char value) const {
        std::string bytes = read_file(mock);
        bytes.at(offset) = value;
        write_file(directory / file, bytes);
    }

    RunResult host(const Words &arguments) const {
        return run_program(joined(joined({program}, flags), arguments), options);
    }

    RunResult run(const Words &more = {}) const {
        return host(joined({"run", "-m", scratch / "tiny.gguf", "-p", "once", "-n", "8", "-t", "1",
                            "--temp", "0", "--json"},
                           more));
    }

    nlohmann::json verdicts(const Words &more = {}) const {
        return by_stem(output_of(host(joined({"--list-devices", "--json"}, more))));
    }

    // The processes in which the entry point of a mock has run.
    Words callers(const std::string &name) const {
        std::istringstream lines(std::filesystem::exists(scratch / name) ? read_file(scratch / name)
                                                                         : "");
        return {std::istream_iterator<std::string>(lines), {}};
    }

    TemporaryDirectory scratch;
    std::string program = build_path("bin/host");
    RunOptions options;
};

inline void check_verdict(const nlohmann::json &verdict, const std::string &status,
                          const std::string &reason) {
    INFO(verdict);
    CHECK(verdict.at("status") == status);
    CHECK_THAT(verdict.at("reason"), has_text(reason));
    CHECK(verdict.at("hint") != "");
}

} // namespace backplane::test
