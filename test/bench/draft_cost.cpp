// Times a step in which a model's head drafts and the model verifies, as a multiple of a plain
// step. With random weights every draft is wrong, so each step also takes one back.
#include <chrono>
#include <cstdio>

#include <fmt/core.h>

#include "registry.hpp"
#include "scheduler.hpp"
#include "steady_drafter.hpp"

using namespace backplane;

namespace {

constexpr size_t prompt_length = 512;
constexpr size_t untimed_steps = 16;
constexpr size_t timed_steps = 128;

// Returns the seconds of a step, and the tokens that one drafts.
std::pair<double, double> time_steps(const Model &model, const std::vector<Device> &devices,
                                     uint32_t depth) {
    Engine engine(
        model, devices,
        {.context = 2048, .speculation = depth == 0 ? Speculation::off : Speculation::anywhere});
    if (depth != 0 && !engine.head()) {
        throw std::runtime_error("the model has no draft head");
    }
    Scheduler scheduler(engine, {}, std::chrono::steady_clock::now,
                        depth == 0 ? nullptr
                                   : std::make_unique<test::SteadyDrafter>(engine, depth));
    std::vector<int32_t> prompt(prompt_length);
    for (size_t i = 0; i < prompt.size(); ++i) {
        prompt[i] = static_cast<int32_t>(i * i % engine.vocabulary_size());
    }
    scheduler.add({.prompt = prompt,
                   .sampling = {.temperature = 0},
                   .on_token = [](int32_t, const Prediction &) { return true; }});
    const auto run = [&](size_t steps) {
        for (size_t step = 0; step < steps; ++step) {
            scheduler.step();
        }
        return std::pair(std::chrono::steady_clock::now(), scheduler.load().drafted_tokens);
    };
    const auto [begun, drafted_before] = run(untimed_steps);
    const auto [ended, drafted] = run(timed_steps);
    return {std::chrono::duration<double>(ended - begun).count() / timed_steps,
            static_cast<double>(drafted - drafted_before) / timed_steps};
}

} // namespace

int main(int count, char **words) try {
    if (count < 4) {
        fmt::print(stderr, "usage: draft-cost MODEL PLUGIN_FOLDER DEVICE [DEPTH...]\n");
        return 2;
    }
    const Model model = load_model(words[1]);
    const Registry registry(Settings(), {.directories = {words[2]}});
    const std::vector<Device> devices = choose_devices(registry, words[3]);
    const double plain = time_steps(model, devices, 0).first;
    fmt::print("a plain step takes {:.3f} ms\n", 1000 * plain);
    for (int index = 4; index < count; ++index) {
        const auto [seconds, drafted] = time_steps(model, devices, std::stoul(words[index]));
        fmt::print("one with {:.2f} drafted tokens takes {:.3f} ms, or {:.3f} plain steps\n",
                   drafted, 1000 * seconds, seconds / plain);
    }
    return 0;
} catch (const std::exception &error) {
    std::fprintf(stderr, "draft-cost: %s\n", error.what());
    return 1;
}
