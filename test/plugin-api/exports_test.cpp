#include "testing.hpp"

using namespace backplane::test;
namespace fs = std::filesystem;

TEST_CASE("a plugin exports its entry point and nothing else") {
    std::vector<fs::path> plugins = {build_path("examples/example.so")};
    for (const fs::path &path : fs::directory_iterator(build_path("lib/backplane/plugins"))) {
        plugins.push_back(path);
    }
    for (const fs::path &plugin : plugins) {
        INFO(plugin);
        CHECK(run_program({"nm", "--dynamic", "--defined-only", "--format=just-symbols", plugin})
                  .out == "backplane_plugin_reg\n");
    }
}
