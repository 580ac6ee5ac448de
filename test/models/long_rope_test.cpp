// Long RoPE against the answers that transformers generated, which with_transformers.py recorded.
// The model's original context is 128 tokens, and its default context is 1,024.
#include <cmath>

#include <nlohmann/json.hpp>

#include "seeded_model.hpp"
#include "test_devices.hpp"
#include "test_scheduler.hpp"
#include "testing.hpp"

using namespace backplane;
using namespace backplane::test;

namespace {

struct RecordedAnswer {
    std::vector<int32_t> prompt;
    std::vector<int32_t> tokens;
    std::vector<std::vector<double>> log_probabilities; // of the first ids, for each token
};

struct LongRope : TestDevices {
    LongRope() {
        for (const auto &entry : nlohmann::json::parse(read_file(BACKPLANE_LONG_ROPE))) {
            const std::string prompt = entry.at("prompt");
            answers.push_back({{prompt.begin(), prompt.end()},
                               entry.at("tokens"),
                               entry.at("log_probabilities")});
        }
    }

    // The request checks each of its tokens, with the bound of the other recorded cases.
    static GenerationRequest request_for(const RecordedAnswer &answer) {
        const auto count = std::make_shared<size_t>();
        return {
            .prompt = answer.prompt,
            .max_tokens = answer.tokens.size(),
            .sampling = {.temperature = 0},
            .candidates = SIZE_MAX,
            .on_token =
                [&answer, count](int32_t token, const Prediction &prediction) {
                    const std::vector<double> &expected = answer.log_probabilities.at(*count);
                    double squares = 0;
                    for (size_t id = 0; id < expected.size(); ++id) {
                        const float logit = prediction.logits()[id];
                        squares += std::pow(prediction.log_probability(logit) - expected[id], 2);
                    }
                    CAPTURE(answer.prompt.size(), *count);
                    CHECK(std::sqrt(squares / static_cast<double>(expected.size())) <
                          2 * BP_TOLERANCE_ATTENTION);
                    CHECK(token == answer.tokens[(*count)++]);
                    return true;
                },
            .on_end = [&answer, count](const Outcome &) { CHECK(*count == answer.tokens.size()); }};
    }

    void check_one_by_one(Engine &engine) const {
        for (const RecordedAnswer &answer : answers) {
            TestScheduler(engine).generate(request_for(answer));
        }
    }

    Model model = seeded_case("phi3_long");
    std::vector<RecordedAnswer> answers; // to prompts of 40, 121, 124, 128, 129 and 200 tokens
};

// Drafts the recorded answer, as far as it may.
struct RecordedDrafter final : Drafter {
    explicit RecordedDrafter(const RecordedAnswer &known) : answer(known) {}

    void write(std::span<Draft> drafts) override {
        Draft &draft = drafts[0];
        const auto rest =
            std::span(answer.tokens)
                .subspan(draft.text.tokens.size() - answer.prompt.size(), draft.max_length);
        draft.tokens.assign(rest.begin(), rest.end());
    }

    const RecordedAnswer &answer;
};

} // namespace

TEST_CASE_METHOD(LongRope, "long RoPE gives transformers' answers in batches of any size") {
    Engine engine(model, cpu(), {.batch = GENERATE(0U, 7U, 128U), .threads = 1});
    REQUIRE(engine.context() == 1024);
    check_one_by_one(engine);
}

TEST_CASE_METHOD(LongRope, "long RoPE gives them wherever the model is placed") {
    std::vector<Device> devices = gpus({1024, 1024});
    EngineOptions options{.threads = 1};
    bp_plugin refusing = *devices[0].plugin;
    SECTION("on one GPU, which runs ahead") {
        devices = gpus();
        REQUIRE(Engine(model, devices, options).can_run_ahead());
    }
    SECTION("on two GPUs and the CPU") {
        options.gpu_layers = 3;
    }
    SECTION("where a GPU refuses to compile its part") {
        refusing.compile = [](bp_session *, const bp_graph *, bp_weight *const *, bp_cache *const *,
                              bp_program **, bp_error *) -> bp_status { return BP_UNSUPPORTED; };
        devices[0].plugin = &refusing;
    }
    Engine engine(model, devices, options);
    check_one_by_one(engine);
}

TEST_CASE_METHOD(LongRope, "short and long requests give them side by side") {
    const bool runs_ahead = GENERATE(false, true);
    const uint32_t cache_tokens = GENERATE(256U, 1024U);
    Engine engine(model, runs_ahead ? gpus() : cpu(),
                  {.batch = 48,
                   .sequences = 6,
                   .threads = 1,
                   .shares_cache = true,
                   .cache_tokens = cache_tokens});
    TestScheduler scheduler(engine);
    for (const size_t index : {5, 0, 2, 4, 3, 1}) {
        scheduler.add(request_for(answers[index]));
    }
    scheduler.drain();
    CHECK(scheduler.load().generated_tokens == 6 * 8);
}

TEST_CASE_METHOD(LongRope, "short and long texts share prefixes only among themselves") {
    Engine engine(model, cpu(), {.threads = 1, .shares_cache = true});
    TestScheduler scheduler(engine);
    const auto cached = [&](size_t index) {
        return scheduler.generate(request_for(answers[index])).cached_tokens;
    };
    CHECK(cached(0) == 0);
    CHECK(cached(4) == 0);
    CHECK(cached(1) == 40);
    CHECK(cached(5) == 129);
}

TEST_CASE_METHOD(LongRope, "a draft ends where a text becomes long") {
    Engine engine(model, cpu(), {.threads = 1, .speculation = Speculation::exact});
    TestScheduler scheduler(engine, {}, std::chrono::steady_clock::now,
                            std::make_unique<RecordedDrafter>(answers[2]));

    // Tokens 126 to 128 are drafted, 129 comes with them, 130 from the second prefill, and 131 is
    // drafted again.
    const Outcome outcome = scheduler.generate(request_for(answers[2]));
    CHECK(outcome.drafted_tokens == 4);
    CHECK(outcome.accepted_tokens == 4);
}

TEST_CASE_METHOD(LongRope,
                 "the second set of factors adds one table, and no other weight or cache") {
    const Graph short_only = build_model_graph(model, 1, 128).graph;
    const Graph both = build_model_graph(model, 1).graph;
    CHECK(short_only.subgraphs.size() == 1);
    CHECK(both.subgraphs.size() == 2);
    CHECK(both.weights.size() == short_only.weights.size() + 1);
    CHECK(both.caches.size() == short_only.caches.size());
}
