// Whichever of the scheduler's allocations fails, at most one request fails with it.
#include <cstdlib>

#include "seeded_model.hpp"
#include "tiny_engine.hpp"
#include "watched_engine.hpp"

using namespace backplane;
using namespace backplane::test;

namespace {

// While this is set, it counts the thread's allocations down, and the one that reaches 0 fails.
thread_local long *allocations_left = nullptr;

// A device's own failure is that of all requests, so allocations within its calls succeed.
class SparedPipeline final : public WatchedPipeline {
public:
    using WatchedPipeline::WatchedPipeline;

    void submit(uint32_t subgraph, const bp_step &step) override {
        spare([&] { WatchedPipeline::submit(subgraph, step); });
    }
    void sample(std::span<const bp_sampling> rows) override {
        spare([&] { WatchedPipeline::sample(rows); });
    }
    void wait() override {
        spare([&] { WatchedPipeline::wait(); });
    }

private:
    static void spare(const auto &call) {
        long *const counter = std::exchange(allocations_left, nullptr);
        call();
        allocations_left = counter;
    }
};

} // namespace

[[gnu::noinline]] void *operator new(size_t size) {
    void *memory = allocations_left && --*allocations_left == 0
                       ? nullptr
                       : std::malloc(std::max<size_t>(size, 1));
    return memory ? memory : throw std::bad_alloc();
}

[[gnu::noinline]] void *operator new(size_t size, const std::nothrow_t &) noexcept {
    return std::malloc(std::max<size_t>(size, 1));
}

[[gnu::noinline]] void operator delete(void *memory) noexcept {
    std::free(memory);
}

[[gnu::noinline]] void operator delete(void *memory, size_t) noexcept {
    std::free(memory);
}

TEST_CASE("a failed allocation ends one request at most, and loses no page") {
    const auto [memory, samples] =
        GENERATE(table<std::string, bool>({{"qwen3", false}, {"qwen3_5", true}}));
    Tiny tiny(seeded_case(memory));
    const EngineOptions options{.context = 128,
                                .sequences = 3,
                                .threads = 1,
                                .shares_cache = true,
                                .samples_on_device = samples};
    Engine engine(build_model_graph(tiny.model, 1), [&](const ModelGraph &graph) {
        return std::make_unique<SparedPipeline>(graph, tiny.gpus(), options, 1);
    });
    const std::vector<Tokens> prompts = {{5, 2, 6}, {5, 2, 6, 7, 8}, {9}};

    std::vector<Tokens> expected;
    size_t failures = 0;
    for (long failing = 0, left = 0; left <= 0; ++failing) {
        CAPTURE(memory, failing);
        std::vector<Tokens> answers(prompts.size());
        size_t ended = 0;
        size_t failed = 0;
        {
            TestScheduler scheduler(engine, [](int32_t token) { return token == 2; });
            for (size_t index = 0; index < prompts.size(); ++index) {
                scheduler.add({.prompt = prompts[index],
                               .max_tokens = 3,
                               .sampling = {.temperature = 0, .presence_penalty = 1},
                               .on_token =
                                   [&, index](int32_t token, const Prediction &) {
                                       answers[index].push_back(token);
                                       return true;
                                   },
                               .on_end =
                                   [&](const Outcome &outcome) {
                                       ++ended;
                                       failed += outcome.error ? 1 : 0;
                                   }});
            }
            left = failing;
            allocations_left = &left;
            scheduler.drain();
            allocations_left = nullptr;
        }
        expected = failing == 0 ? answers : expected;
        REQUIRE(ended == prompts.size());
        REQUIRE(failed <= 1);
        size_t right = 0;
        for (size_t index = 0; index < prompts.size(); ++index) {
            right += answers[index] == expected[index] ? 1 : 0;
        }
        REQUIRE(right >= prompts.size() - failed);
        for (size_t group = 0; group < engine.sequences().group_count(); ++group) {
            const PagePool &pool = engine.sequences().pool(group);
            REQUIRE(pool.free_count() == pool.size());
        }
        failures += failed;
    }
    CHECK(failures > 50);
}
