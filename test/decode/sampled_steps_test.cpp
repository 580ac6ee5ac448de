// Sampling within steps. On the device or on the host, a step ahead or not, alone or beside others,
// a request must get the tokens that one step after the other gives it.
#include <deque>

#include "host_sampling.hpp"
#include "seeded_model.hpp"
#include "tiny_engine.hpp"
#include "watched_engine.hpp"

using namespace backplane;
using namespace backplane::test;

namespace {

// Allows only the tokens whose parity is not that of the last one, but anything after a 7.
struct Alternating final : Constraint {
    std::span<const uint32_t> mask() override {
        if (accepted.size() == fails_after) {
            throw std::range_error("the grammar is too deep");
        }
        words.assign(16, accepted.empty() || accepted.back() % 2 == 0 ? 0xaaaaaaaa : 0x55555555);
        return !accepted.empty() && accepted.back() == 7 ? std::span<const uint32_t>() : words;
    }
    void accept(int32_t token) override { accepted.push_back(token); }

    Tokens accepted;
    std::vector<uint32_t> words;
    size_t fails_after = SIZE_MAX;
};

struct Asker {
    GenerationRequest request(size_t max_tokens) {
        return {.prompt = prompt,
                .max_tokens = max_tokens,
                .sampling = sampling,
                .constraint = is_constrained ? std::make_shared<Alternating>() : nullptr,
                .candidates = candidates,
                .on_token =
                    [this](int32_t token, const Prediction &prediction) {
                        tokens.push_back(token);
                        scores.push_back(prediction.score(token));
                        CHECK(prediction.candidates(candidates).size() == candidates);
                        return true;
                    },
                .on_end = [this](const Outcome &ended) { outcome = ended; }};
    }

    SamplingOptions sampling;
    bool is_constrained = false;
    size_t candidates = 0;
    Tokens prompt;

    Tokens tokens;
    std::vector<float> scores;
    std::optional<Outcome> outcome;
};

std::vector<Asker> askers_of_every_kind() {
    return {{{.temperature = 0}},
            {{.seed = 1}},
            {{.top_k = 2, .seed = 2}, false, 2},
            {{.temperature = 1.5f, .top_k = 0, .min_p = 0, .seed = 3}},
            {{.top_p = 0.3f, .seed = 4, .presence_penalty = 1.5f}},
            {{.temperature = 0, .repeat_penalty = 1.6f, .repeat_window = 5}, false, 9},
            {{.seed = 5, .banned = {4, 9}, .frequency_penalty = 0.3f, .biases = {{5, 2}, {9, 9}}}},
            {{.temperature = 0}, true},
            {{.seed = 6, .presence_penalty = 1}, true}};
}

struct Sampling : Tiny {
    using Tiny::Tiny;

    // Repeats the request with no scheduler, from all the logits of each step.
    void check(const Asker &asker) {
        Sampler sampler(asker.sampling, alone.vocabulary_size(), asker.prompt);
        Alternating constraint;
        Tokens text = asker.prompt;
        alone.truncate(0, 0);
        REQUIRE(!asker.tokens.empty());
        for (size_t index = 0; index < asker.tokens.size(); ++index) {
            const Prediction prediction =
                alone.prefill(0, std::span(text).subspan(alone.length(0)), Logits::all);
            bp_sampling sampling = sampler.next();
            sampling.mask = asker.is_constrained ? constraint.mask().data() : nullptr;
            const Sampled expected = sample_on_host(sampling, prediction);
            CAPTURE(asker.sampling.seed, index);
            REQUIRE(asker.tokens[index] == expected.token);
            check_score(asker.scores[index], expected.token, prediction);
            sampler.accept(expected, text);
            constraint.accept(expected.token);
            text.push_back(expected.token);
        }
        alone.truncate(0, 0);
    }

    static void check_score(float score, int32_t token, const Prediction &expected) {
        REQUIRE_THAT(score, WithinAbs(expected.log_probability(expected.logits()[token]),
                                      2 * BP_TOLERANCE_ATTENTION));
    }
};

} // namespace

TEST_CASE("every kind of request gets its own tokens, wherever it is sampled") {
    const std::string place = GENERATE("cpu", "gpu", "gpu without sampling", "chain");
    const std::string memory = GENERATE("qwen3", "qwen3_5");
    CAPTURE(place, memory);
    Sampling fixture(seeded_case(memory));
    WatchedEngine watched(fixture.model, place.starts_with("gpu") ? fixture.gpus() : fixture.cpu(),
                          {.context = 256,
                           .batch = 32,
                           .sequences = 9,
                           .candidates = 4,
                           .threads = 1,
                           .shares_cache = true,
                           .samples_on_device = place != "gpu without sampling"},
                          place == "chain" ? 3 : 1);
    REQUIRE(watched.engine.samples() == (place == "cpu" || place == "gpu"));
    TestScheduler scheduler(watched.engine);
    std::vector<Asker> askers = askers_of_every_kind();
    for (Asker &asker : askers) {
        asker.prompt = fixture.random_tokens(1 + fixture.random() % 60);
        scheduler.add(asker.request(12 + fixture.random() % 12));
        scheduler.step();
        scheduler.step();
    }
    scheduler.drain();
    for (const Asker &asker : askers) {
        CHECK(asker.outcome.value().reason == StopReason::length);
        fixture.check(asker);
    }
    if (place == "gpu") { // It had a step queued at every wait but the last.
        CHECK(std::ranges::count(watched.pipeline->depths, 1U) == 1);
    }
}

TEST_CASE_METHOD(Sampling, "a step copies no more of a row than its own request asks for") {
    WatchedEngine watched(model, gpus(),
                          {.sequences = 9, .candidates = 4, .threads = 1, .shares_cache = true});
    TestScheduler scheduler(watched.engine);
    std::vector<Asker> askers = askers_of_every_kind();
    for (Asker &asker : askers) {
        asker.prompt = random_tokens(5);
        scheduler.add(asker.request(asker.candidates == 0 ? 6 : 3));
    }
    scheduler.drain();
    REQUIRE(watched.pipeline->steps.size() == 6);
    for (size_t index = 0; const WatchedPipeline::Step &step : watched.pipeline->steps) {
        const bool has_all = index++ < 3;
        CHECK(step.selected == (has_all ? 9 : 7));
        CHECK(step.ranked_rows == (has_all ? 2 : 0));
        CHECK(step.logit_rows == (has_all ? 1 : 0));
    }
}

TEST_CASE_METHOD(Sampling, "greedy requests run ahead on a device that cannot sample") {
    std::vector<Device> devices = gpus();
    bp_plugin old = *devices[0].plugin;
    old.sample = nullptr;
    devices[0].plugin = &old;
    WatchedEngine watched(model, devices, {.threads = 1});
    REQUIRE_FALSE(watched.engine.samples());
    Asker asker{.sampling = {.temperature = 0}, .prompt = random_tokens(9)};
    TestScheduler(watched.engine).generate(asker.request(20));
    check(asker);
    CHECK(std::ranges::count(watched.pipeline->depths, 2U) == 19);
}

TEST_CASE_METHOD(Sampling, "drafts change no token under any sampling or constraint") {
    // Drafts the known answer, but for every fifth token.
    struct Informed final : Drafter {
        explicit Informed(const Asker &asker) : known(asker) {}
        void write(std::span<Draft> drafts) override {
            auto &[request, text, max_length, tokens, sequence] = drafts[0];
            for (size_t at = text.tokens.size() - known.prompt.size(); tokens.size() < max_length;
                 ++at) {
                tokens.push_back(known.tokens[at] ^ (at % 5 == 0 ? 1 : 0));
            }
        }
        const Asker &known;
    };
    Engine engine(model, GENERATE(false, true) ? gpus() : cpu(),
                  {.candidates = 40,
                   .threads = 1,
                   .samples_on_device = GENERATE(false, true),
                   .speculation = Speculation::anywhere});
    for (Asker plain : askers_of_every_kind()) {
        plain.prompt = random_tokens(6);
        Asker drafted = plain;
        TestScheduler(alone).generate(plain.request(40));
        TestScheduler scheduler(engine, {}, std::chrono::steady_clock::now,
                                std::make_unique<Informed>(plain));
        CHECK(scheduler.generate(drafted.request(40)).accepted_tokens > 25);
        CHECK(drafted.tokens == plain.tokens);
        check(drafted);
    }
}

TEST_CASE_METHOD(Sampling, "a constraint that fails or allows nothing ends its own request") {
    Engine engine(model, gpus(),
                  {.sequences = 40,
                   .threads = 1,
                   .shares_cache = true,
                   .samples_on_device = GENERATE(false, true)});
    TestScheduler scheduler(engine);
    std::deque<Asker> askers;
    for (uint32_t seed = 0; seed < 40; ++seed) {
        Asker &asker = askers.emplace_back(Asker{{.seed = seed}, true, 0, random_tokens(3)});
        for (int32_t odd = 1; seed == 1 && odd < 30; odd += 2) {
            asker.sampling.banned.push_back(odd);
        }
        GenerationRequest request = asker.request(8);
        static_cast<Alternating &>(*request.constraint).fails_after = seed == 0 ? 3 : SIZE_MAX;
        scheduler.add(std::move(request));
    }
    scheduler.drain();
    CHECK(askers[0].tokens.size() == 3);
    CHECK_THROWS_WITH(std::rethrow_exception(askers[0].outcome->error), has_text("too deep"));
    CHECK_THROWS_WITH(std::rethrow_exception(askers[1].outcome->error), has_text("every token"));
    for (size_t index = 2; index < askers.size(); ++index) {
        CHECK(askers[index].tokens.size() == 8);
        check(askers[index]);
    }
}

TEST_CASE("each token of a prompt is scored once and in order, with few rows in a step") {
    const std::string place = GENERATE("cpu", "gpu", "chain");
    const std::string memory = GENERATE("qwen3", "gemma2", "qwen3_5");
    const size_t max_tokens = GENERATE(0, 100);
    CAPTURE(place, memory, max_tokens);
    Sampling fixture(seeded_case(memory));
    WatchedEngine watched(fixture.model, place == "gpu" ? fixture.gpus() : fixture.cpu(),
                          {.context = 384,
                           .sequences = 3,
                           .predictions = 100,
                           .candidates = 2,
                           .threads = 1,
                           .shares_cache = true,
                           .cache_tokens = 448},
                          place == "chain" ? 3 : 1);
    TestScheduler scheduler(watched.engine, [](int32_t token) { return token == 2; });
    const Tokens text = fixture.random_tokens(170);
    std::deque<Asker> askers;
    std::vector<std::vector<float>> scores(4);
    for (const ptrdiff_t length : {120, 170, 1, 170}) { // the last could come from the cache
        std::vector<float> &own = scores[askers.size()];
        Asker &asker = askers.emplace_back(
            Asker{{.temperature = 0}, false, 1, {text.begin(), text.begin() + length}});
        GenerationRequest request = asker.request(max_tokens);
        request.on_prompt_token = [&](int32_t token, const Prediction &prediction) {
            CHECK(token == text.at(own.size() + 1));
            own.push_back(prediction.score(token));
            CHECK(prediction.log_probability(prediction.candidates(1).at(0).logit) >=
                  own.back() - 1e-4);
        };
        scheduler.add(std::move(request));
    }
    scheduler.drain();

    for (size_t index = 0; index < askers.size(); ++index) {
        CHECK_FALSE(askers[index].outcome.value().error);
        CHECK(askers[index].tokens.size() == max_tokens);
        REQUIRE(scores[index].size() == askers[index].prompt.size() - 1);
    }
    for (size_t at = 0; at + 1 < text.size(); ++at) {
        const Prediction expected = fixture.alone.prefill(0, {&text[at], 1}, Logits::all);
        for (const std::vector<float> &own : scores) {
            if (at < own.size()) {
                Sampling::check_score(own[at], text[at + 1], expected);
            }
        }
    }
    for (const WatchedPipeline::Step &step : watched.pipeline->steps) {
        CHECK(step.logit_rows <= (place == "chain" ? 64 + 3 : 0));
    }
}
