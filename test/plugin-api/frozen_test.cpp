#include "backplane/plugin.h"
#include "host_runs.hpp"
#include "tiny_model.hpp"

using namespace backplane::test;
namespace fs = std::filesystem;

TEST_CASE("a plugin built from each frozen header conforms, and runs a model") {
    INFO("keep the ABI; a new version of it is copied with test/plugin-api/freeze.sh");
    const fs::path folder = build_path("test/lib/frozen");
    REQUIRE(fs::exists(folder / ("frozen-" + std::to_string(BP_ABI_MAJOR) + "." +
                                 std::to_string(BP_ABI_MINOR) + native_name(".so"))));

    const TemporaryDirectory directory;
    write_gguf(tiny_model(), directory / "model.gguf");
    const Words run = {"-m",    directory / "model.gguf", "-p", "once", "-n", "8", "--temp", "0",
                       "--json"};
    const auto on_cpu = output_of(run_host_with({plugin_path("cpu-baseline")}, run));

    for (const fs::directory_entry &entry : fs::directory_iterator(folder)) {
        const Path plugin = entry.path();
        INFO(plugin);
        CHECK(output_of(run_host({"check-plugin", plugin, "--json"}))["passed"] > 0);
        const auto result = output_of(run_host_with({plugin_path("cpu-baseline"), plugin},
                                                    joined(run, {"--device", "example"})));
        CHECK(result["devices"][0] == "example0");
        CHECK(result["tokens"] == on_cpu["tokens"]);
    }
}
