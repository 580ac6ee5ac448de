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

TEST_CASE("a sampled row gets the same bits on any number of threads, and beside any other rows") {
    const Registry registry(
        Settings(), {.files = {test::plugin_path("cpu-baseline")}, .scan_directories = false});
    constexpr uint32_t width = 70001;
    const std::vector<float> logits = check::Random("logits").normal(width);
    const auto first_row = [&](uint32_t threads, uint32_t rows, const bp_sampling &filters) {
        check::Trial trial(registry.devices().at(0), threads, "threads");
        GraphBuilder &g = trial.builder();
        g.output(g.sample(g.input(width, BP_ROWS_SELECTED)));
        trial.compile({.max_tokens = rows, .max_selected = rows});

        check::Sequence sequence;
        check::Step step = trial.step({{&sequence, rows}});
        std::ranges::copy(logits, step.inputs[0].begin());
        step.sampling[0].filters = filters;
        std::vector<float> results = trial.run(step).at(0);
        results.resize(4);
        return results;
    };
    for (const uint32_t top_k : {0, 40, 5000}) {
        const bp_sampling filters{.temperature = 0.9F, .top_k = top_k, .top_p = 0.9F, .draw = 0.7F};
        const std::vector<float> alone = first_row(1, 1, filters);
        CHECK(first_row(5, 1, filters) == alone);
        CHECK(first_row(4, 2, filters) == alone);
        CHECK(first_row(2, 5, filters) == alone);
    }
}
