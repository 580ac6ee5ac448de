// The tiny model, with an engine that runs one sequence at a time to compare others with.
#pragma once

#include "test_devices.hpp"
#include "test_scheduler.hpp"
#include "testing.hpp"
#include "tiny_model.hpp"

namespace backplane::test {

using Tokens = std::vector<int32_t>;

// With no scheduler, and nothing from an earlier text.
inline Tokens greedy_tokens(Engine &engine, const Tokens &prompt, size_t count) {
    engine.truncate(0, 0);
    Tokens tokens = {engine.prefill(0, prompt).best()};
    while (tokens.size() < count) {
        tokens.push_back(engine.prefill(0, std::span(tokens).last(1)).best());
    }
    engine.truncate(0, 0);
    return tokens;
}

struct Tiny : TestDevices {
    explicit Tiny(Model chosen = tiny_model()) : model(std::move(chosen)) {}

    Tokens random_tokens(size_t count) {
        Tokens tokens(count);
        std::ranges::generate(tokens, [&] { return random() % alone.vocabulary_size(); });
        return tokens;
    }

    // Logits are of size 1. Other kernels add in another order, and may so round a cached key the
    // other way.
    void check_as_alone(std::span<const float> logits, std::span<const int32_t> tokens) {
        alone.truncate(0, 0);
        const Prediction expected =
            alone.prefill(0, tokens, Logits::all, alone.subgraph_for(tokens.size()));
        REQUIRE(logits.size() == expected.logits().size());
        for (size_t id = 0; id < logits.size(); ++id) {
            REQUIRE_THAT(logits[id], WithinAbs(expected.logits()[id], BP_TOLERANCE_ATTENTION));
        }
    }

    void check_as_alone(const Prediction &prediction, std::span<const int32_t> tokens) {
        check_as_alone(prediction.logits(), tokens);
    }

    Model model;
    Engine alone{model, cpu(), {.candidates = 2, .threads = 1}};
    std::mt19937 random{7};
};

} // namespace backplane::test
