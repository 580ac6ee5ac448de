#include <algorithm>
#include <cmath>

#include "registry.hpp"
#include "test_files.hpp"
#include "testing.hpp"
#include "trial.hpp"

using namespace backplane;

TEST_CASE("top-k is right where whole slices of a row are ruled out") {
    const Registry registry(
        Settings(), {.files = {test::plugin_path("cpu-baseline")}, .scan_directories = false});
    constexpr uint32_t width = 50000;
    check::Trial trial(registry.devices().at(0), 2, "ruled out");
    GraphBuilder &g = trial.builder();
    g.output(g.top_k(g.input(width), 5));
    trial.compile({.max_tokens = 1});

    check::Sequence sequence;
    check::Step step = trial.step({{&sequence, 1}});
    std::fill_n(step.inputs[0].begin(), width / 2, -INFINITY);
    trial.run(step);
    CHECK(trial.finish() <= 1);
}
