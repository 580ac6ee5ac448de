// Drafts. Whatever is drafted and taken back, a request must see the same bits as without them.
#include <nlohmann/json.hpp>

#include "draft_model.hpp"
#include "prompt_lookup.hpp"
#include "quantizer.hpp"
#include "seeded_model.hpp"
#include "tiny_engine.hpp"
#include "watched_engine.hpp"

using namespace backplane;
using namespace backplane::test;

namespace {

struct Answer {
    Tokens tokens;
    std::vector<float> logits; // of all tokens
    Outcome outcome;
};

// A scheduler whose clock goes by the work done: a step takes 1, and each further token in it
// `token_cost`.
struct Drafting {
    Drafting(const Model &model, const std::vector<Device> &chosen, Speculation speculation,
             EngineOptions options = {})
        : engine(model, chosen, with(std::move(options), speculation)) {}

    static EngineOptions with(EngineOptions options, Speculation speculation) {
        options.threads = 1;
        options.speculation = speculation;
        return options;
    }

    std::chrono::steady_clock::time_point now() const {
        const Scheduler::Load load = scheduler.load();
        const double time = static_cast<double>(load.steps) +
                            token_cost * static_cast<double>(load.computed_tokens - load.steps);
        return std::chrono::steady_clock::time_point(
            std::chrono::microseconds(static_cast<int64_t>(1000 * time)));
    }

    static GenerationRequest request(Answer &answer, const Tokens &prompt, size_t count,
                                     const SamplingOptions &sampling) {
        return {.prompt = prompt,
                .sampling = sampling,
                .candidates = SIZE_MAX,
                .on_token =
                    [&answer, count](int32_t token, const Prediction &prediction) {
                        answer.tokens.push_back(token);
                        std::ranges::copy(prediction.logits(), std::back_inserter(answer.logits));
                        return answer.tokens.size() < count;
                    },
                .on_end = [&answer](const Outcome &outcome) { answer.outcome = outcome; }};
    }

    Answer generate(const Tokens &prompt, size_t count, const SamplingOptions &sampling) {
        Answer answer;
        scheduler.generate(request(answer, prompt, count, sampling));
        return answer;
    }

    double token_cost = 0;
    Engine engine;
    TestScheduler scheduler{engine, {}, [this] { return now(); }};
};

// Mostly token 5, with others between, so that drafts fail at any of their places.
const SamplingOptions stuttering = {
    .temperature = 3, .top_k = 3, .top_p = 1, .min_p = 0, .biases = {{5, 109}, {6, 100}, {7, 100}}};

const SamplingOptions monotonous = {.temperature = 0, .biases = {{5, 100}}};

Tokens counting(size_t count) {
    Tokens tokens(count);
    for (size_t i = 0; i < count; ++i) {
        tokens[i] = static_cast<int32_t>(3 + i * i % 23);
    }
    return tokens;
}

void check_same(const Answer &answer, const Answer &expected) {
    CHECK(answer.tokens == expected.tokens);
    CHECK((answer.logits == expected.logits));
    CHECK(answer.outcome.reason == expected.outcome.reason);
    CHECK(answer.outcome.cached_tokens == expected.outcome.cached_tokens);
}

} // namespace

TEST_CASE("a draft follows the longest repetition, and of those the latest") {
    const auto draft = [](const Tokens &text) {
        const Repetition repetition = find_repetition(text);
        if (repetition.length == 0) {
            return Tokens();
        }
        Tokens step = draft_after(text, repetition, 4);
        step.insert(step.begin(), text.back());
        return step;
    };
    CHECK(draft({1}).empty());
    CHECK(draft({1, 2, 3}).empty());
    CHECK(draft({1, 2, 3, 4, 5, 9, 2, 6, 1, 2}) == Tokens{2, 3, 4, 5, 9});
    CHECK(draft({1, 2, 3, 1, 2, 4, 5, 6, 7, 1, 2}) == Tokens{2, 4, 5, 6, 7});
    CHECK(draft({7, 1, 2, 3, 1}) == Tokens{1, 2, 3, 1, 2});
    CHECK(draft({4, 4}) == Tokens{4, 4, 4, 4, 4});
}

TEST_CASE("drafts are as long as pays, by how often they are right and what they cost") {
    DraftCosts costs;
    PromptLookup lookup;
    PrefixKey text{.tokens = Tokens(20, 1)};
    const auto best_length = [&](uint32_t max_length) {
        const DraftChances chances = lookup.chances({0, text, max_length});
        const DraftPlan plan = costs.best_plan({&chances, 1});
        return plan.gain > 1.1 ? plan.depth : 0;
    };
    // A text that ends in a long repetition goes on as that did, or with a new token.
    const auto run = [&](int steps, bool is_right, const auto &seconds) {
        int drafts = 0;
        for (int step = 0; step < steps; ++step) {
            const uint32_t length = best_length(7);
            drafts += length != 0 ? 1 : 0;
            costs.add_step(1, length, seconds(length));
            PrefixKey other = text;
            lookup.chances({1, other, 7});
            other.tokens.push_back(is_right ? 1 : 2);
            lookup.chances({1, other, 7});
            lookup.forget(1);
        }
        return drafts;
    };
    const auto nearly_free = [](uint32_t length) { return 1 + 0.01 * length; };
    run(100, true, nearly_free);
    CHECK(best_length(7) == 7);
    CHECK(best_length(2) == 2);
    CHECK(lookup.chances({2, {.tokens = {1, 2, 3}}, 7}) == DraftChances{});

    SECTION("wrong ones stop, and begin again when they would be right") {
        run(100, false, nearly_free);
        CHECK(run(100, false, nearly_free) == 0);
        CHECK(run(100, true, nearly_free) > 90);
    }
    SECTION("dear ones stop but for a few trials, which find out when they are cheap again") {
        const auto dear = [](uint32_t length) { return 1 + 2.0 * length; };
        run(100, true, dear);
        CHECK(run(1000, true, dear) < 50);
        CHECK(run(1000, true, nearly_free) > 500);
        run(2000, true, nearly_free); // the longest was the dearest, and is the last to be tried
        CHECK(best_length(7) == 7);
    }
    SECTION("they end where the price jumps") {
        run(100, true, [](uint32_t length) { return length <= 3 ? 1.0 : 4.0; });
        CHECK(best_length(7) == 3);
    }
    SECTION("one slow step changes nothing") {
        costs.add_step(1, 1, 1000);
        costs.add_step(1, 7, 1000);
        CHECK(best_length(7) >= 6);
    }
}

TEST_CASE("drafts change no bit of any logit, on any CPU variant") {
    const auto [name, type, changes] = GENERATE(table<std::string, bp_type, std::string>({
        {"qwen3", BP_TYPE_Q4_K,
         R"({"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2})"},
        {"qwen2", BP_TYPE_Q4_0, R"({"num_attention_heads": 16, "num_key_value_heads": 1})"},
        {"gemma2", BP_TYPE_Q8_0, "{}"},
        {"gemma3", BP_TYPE_F16, R"({"sliding_window": 270})"},
        {"gpt2", BP_TYPE_F16, "{}"},
        {"gpt_oss", BP_TYPE_Q8_0, "{}"},
        {"qwen3_5", BP_TYPE_Q8_0, "{}"},
        {"nemotron_h", BP_TYPE_F16, "{}"},
    }));
    nlohmann::json config = nlohmann::json::parse(case_config(name));
    config.update(nlohmann::json::parse(changes));
    const TemporaryDirectory folder;
    write_seeded_folder(config.dump(), folder / "model");
    quantize(load_model(folder / "model"), folder / "model.gguf", {.type = type});
    const Model model = load_model(folder / "model.gguf");

    const Registry registry(Settings(), {.directories = {plugin_path("cpu-baseline").parent_path()},
                                         .wanted_kinds = BP_KIND_CPU});
    REQUIRE(!registry.devices().empty());
    for (const Device &device : registry.devices()) {
        CAPTURE(name, device.plugin_name);
        const auto answer_with = [&](Speculation speculation) {
            return Drafting(model, {device}, speculation).generate(counting(230), 180, stuttering);
        };
        const Answer answer = answer_with(Speculation::exact);
        check_same(answer, answer_with(Speculation::off));
        CHECK(answer.outcome.accepted_tokens > 40);
        CHECK(answer.outcome.drafted_tokens > answer.outcome.accepted_tokens + 40);
    }
}

TEST_CASE_METHOD(Tiny, "greedy text stays as it was, also on a device that runs ahead") {
    const bool runs_ahead = GENERATE(false, true);
    Drafting drafting(model, runs_ahead ? gpus() : cpu(), Speculation::anywhere);
    REQUIRE(drafting.engine.can_run_ahead() == runs_ahead);
    const Tokens prompt = random_tokens(20);
    const Answer answer = drafting.generate(prompt, 200, {.temperature = 0});
    CHECK(answer.tokens == greedy_tokens(alone, prompt, 200));
    CHECK(answer.outcome.accepted_tokens > 0);
    CHECK(drafting.scheduler.load().steps <= 201 - answer.outcome.accepted_tokens);
}

// Pearson's test of two samples, on runs of three tokens from three, with seeds that differ. With
// 26 degrees of freedom, chance exceeds the limit once in a thousand times.
TEST_CASE_METHOD(Tiny, "sampled answers have the same distribution with drafts as without") {
    const std::vector<Device> chosen = GENERATE(false, true) ? gpus() : cpu();
    const auto count_runs = [&](Speculation speculation, uint32_t first_seed) {
        Drafting drafting(model, chosen, speculation);
        std::map<Tokens, double> counts;
        SamplingOptions sampling = stuttering;
        sampling.temperature = 6;
        for (sampling.seed = first_seed; sampling.seed < first_seed + 60; ++sampling.seed) {
            const Tokens tokens = drafting.generate(counting(5), 180, sampling).tokens;
            for (auto run = tokens.begin(); run != tokens.end(); run += 3) {
                ++counts[{run, run + 3}];
            }
        }
        CHECK((drafting.scheduler.load().accepted_tokens > 2000) ==
              (speculation != Speculation::off));
        return counts;
    };
    std::map<Tokens, double> with = count_runs(Speculation::anywhere, 0);
    const std::map<Tokens, double> without = count_runs(Speculation::off, 1000);
    REQUIRE(without.size() == 27);
    double statistic = 0;
    for (const auto &[run, count] : without) {
        statistic += std::pow(with[run] - count, 2) / (with[run] + count);
    }
    CHECK(with.size() == 27);
    CHECK(statistic < 54.05);
}

TEST_CASE_METHOD(Tiny, "any drafter's tokens count up to the first that is wrong") {
    // Drafts three tokens of the known text, of which the last is wrong.
    struct Flawed final : Drafter {
        explicit Flawed(Tokens whole) : known(std::move(whole)) {}
        void write(std::span<Draft> drafts) override {
            if (const size_t next = drafts[0].text.tokens.size(); drafts[0].max_length >= 3) {
                drafts[0].tokens = {known[next], known[next + 1], known[next + 2] == 0 ? 1 : 0};
            }
        }
        Tokens known;
    };
    const Tokens prompt = random_tokens(20);
    const Tokens expected = greedy_tokens(alone, prompt, 32);
    Tokens whole = prompt;
    whole.insert(whole.end(), expected.begin(), expected.end());

    Engine engine(model, cpu(), Drafting::with({}, Speculation::exact));
    TestScheduler scheduler(engine, {}, std::chrono::steady_clock::now,
                            std::make_unique<Flawed>(whole));
    Answer answer;
    GenerationRequest request = Drafting::request(answer, prompt, SIZE_MAX, {.temperature = 0});
    request.max_tokens = expected.size();
    scheduler.generate(request);
    CHECK(answer.tokens == expected);
    CHECK(answer.outcome.drafted_tokens == 30);
    CHECK(answer.outcome.accepted_tokens == 20);
    CHECK(scheduler.load().steps == 1 + 10 + 1);
}

TEST_CASE("an answer that ends within a draft leaves the cache as it would without") {
    const Tiny tiny(seeded_case(GENERATE("qwen3", "gemma2", "lfm2")));
    const EngineOptions options{.context = 192, .shares_cache = true};
    for (size_t count = 40; count < 48; ++count) {
        Drafting with(tiny.model, tiny.cpu(), Speculation::exact, options);
        Drafting without(tiny.model, tiny.cpu(), Speculation::off, options);
        Tokens text = counting(60);
        const Answer first = with.generate(text, count, monotonous);
        check_same(first, without.generate(text, count, monotonous));
        CHECK(first.outcome.accepted_tokens > 0);

        text.insert(text.end(), first.tokens.begin(), first.tokens.end());
        text.insert(text.end(), {8, 9, 10});
        const Answer second = with.generate(text, SIZE_MAX, monotonous);
        check_same(second, without.generate(text, SIZE_MAX, monotonous));
        CHECK(second.outcome.reason == StopReason::context_full);
    }
}

TEST_CASE_METHOD(Tiny, "drafts stop where their tokens cost as much as steps") {
    const auto drafted_at = [&](double token_cost) {
        Drafting drafting(model, cpu(), Speculation::exact);
        drafting.token_cost = token_cost;
        drafting.generate(counting(5), 250, monotonous);
        return drafting.generate(counting(6), 250, monotonous).outcome.drafted_tokens;
    };
    CHECK(drafted_at(0.05) > 200);
    CHECK(drafted_at(2) < 50);
}

TEST_CASE_METHOD(Tiny, "nothing is drafted where it could change a result, or slow others down") {
    const auto drafts = [](const Model &used, const std::vector<Device> &chosen,
                           Speculation speculation, const EngineOptions &options = {}) {
        Drafting drafting(used, chosen, speculation, options);
        return drafting.generate(counting(5), 40, monotonous).outcome.drafted_tokens != 0;
    };
    SECTION("with a recurrent state, on a device that keeps no history of it") {
        std::vector<Device> chosen = gpus();
        CHECK(drafts(seeded_case("qwen3_5"), chosen, Speculation::anywhere));
        static const auto supports = chosen[0].plugin->supports;
        bp_plugin older = *chosen[0].plugin;
        older.supports = [](const bp_device *device, const bp_graph *graph, const bp_node *node) {
            return !(node->flags & BP_STATE_HISTORY) && supports(device, graph, node);
        };
        chosen[0].plugin = &older;
        CHECK_FALSE(drafts(seeded_case("qwen3_5"), chosen, Speculation::anywhere));
    }
    SECTION("on a device that does not promise the same bits") {
        std::vector<Device> chosen = gpus();
        chosen[0].info.invariant_tokens = 0;
        CHECK_FALSE(drafts(model, chosen, Speculation::exact));
        CHECK(drafts(model, chosen, Speculation::anywhere));
    }
    SECTION("beyond the batch") {
        CHECK_FALSE(drafts(model, cpu(), Speculation::exact, {.batch = 1}));
        CHECK(drafts(model, cpu(), Speculation::exact, {.batch = 3}));
    }
    SECTION("where a step with drafts would be longer than the device's promise") {
        Drafting drafting(model, cpu(), Speculation::exact, {.sequences = 5});
        std::vector<Answer> answers(5);
        for (Answer &answer : answers) {
            drafting.scheduler.add(Drafting::request(answer, counting(5), 40, monotonous));
        }
        drafting.scheduler.drain();
        CHECK(drafting.scheduler.load().drafted_tokens == 0);
    }
}

TEST_CASE_METHOD(Tiny, "answers that share their steps get drafts too") {
    const auto [speculation, count] = GENERATE(
        table<Speculation, uint32_t>({{Speculation::exact, 2}, {Speculation::anywhere, 9}}));
    Drafting drafting(model, cpu(), speculation, {.sequences = count, .predictions = 64});
    std::vector<Answer> answers(count);
    const auto sampling = [](size_t index) {
        SamplingOptions options = stuttering;
        options.seed = static_cast<uint32_t>(index);
        return options;
    };
    for (size_t index = 0; index < count; ++index) {
        drafting.scheduler.add(
            Drafting::request(answers[index], counting(5 + index), 150, sampling(index)));
    }
    while (drafting.scheduler.load().running + drafting.scheduler.load().waiting == count) {
        drafting.scheduler.step();
    }
    CHECK(drafting.scheduler.load().accepted_tokens > 40 * count);
    drafting.scheduler.drain();
    Drafting plain(model, cpu(), Speculation::off);
    for (size_t index = 0; index < count; ++index) {
        CHECK(answers[index].tokens ==
              plain.generate(counting(5 + index), 150, sampling(index)).tokens);
    }
}

namespace {

// A model with a draft model, and a clock by which a step of that takes `small_cost` of the
// model's.
struct DraftedByModel {
    DraftedByModel(const Model &model, const Model &small, const std::vector<Device> &devices,
                   double small_cost)
        : engine(model, devices, options()) {
        engine.set_draft_engine(
            std::make_unique<Engine>(build_model_graph(small, 1), [&](const ModelGraph &graph) {
                auto executor = std::make_unique<WatchedPipeline>(graph, devices, options(), 1);
                watched = executor.get();
                return executor;
            }));
        scheduler.emplace(engine, nullptr, [this, small_cost] {
            const double steps = static_cast<double>(scheduler->load().steps) +
                                 small_cost * static_cast<double>(watched->steps.size());
            return std::chrono::steady_clock::time_point(
                std::chrono::microseconds(static_cast<int64_t>(1000 * steps)));
        });
    }

    EngineOptions options() const {
        return {.batch = 32,
                .sequences = 3,
                .predictions = 24,
                .threads = 1,
                .shares_cache = true,
                .speculation = Speculation::anywhere,
                .looks_up_prompts = false,
                .sessions = sessions};
    }

    Answer generate(const Tokens &prompt, size_t count, const SamplingOptions &sampling) {
        Answer answer;
        scheduler->generate(Drafting::request(answer, prompt, count, sampling));
        return answer;
    }

    std::shared_ptr<SharedSessions> sessions = std::make_shared<SharedSessions>();
    Engine engine;
    WatchedPipeline *watched = nullptr;
    std::optional<TestScheduler> scheduler;
};

} // namespace

TEST_CASE("a model that drafts for itself is always right, alone and in a batch") {
    Tiny tiny(seeded_case(GENERATE("qwen3", "gemma2", "qwen3_5")));
    const bool runs_ahead = GENERATE(false, true);
    DraftedByModel pair(tiny.model, tiny.model, runs_ahead ? tiny.gpus() : tiny.cpu(), 0.05);
    CHECK(pair.sessions->size() == 1);

    std::vector<Answer> answers(GENERATE(1, 3));
    std::vector<Tokens> prompts;
    for (Answer &answer : answers) {
        pair.scheduler->add(Drafting::request(answer, prompts.emplace_back(tiny.random_tokens(70)),
                                              120, {.temperature = 0}));
    }
    pair.scheduler->drain();
    for (size_t index = 0; index < answers.size(); ++index) {
        const Outcome &outcome = answers[index].outcome;
        CHECK(answers[index].tokens == greedy_tokens(tiny.alone, prompts[index], 120));
        CHECK(outcome.accepted_tokens > 50);
        CHECK(outcome.drafted_tokens <= outcome.accepted_tokens + max_draft_tokens);
    }

    // Of the next turn, the draft model reads only what is new.
    Tokens next = prompts[0];
    next.insert(next.end(), answers[0].tokens.begin(), answers[0].tokens.end());
    next.push_back(5);
    pair.watched->steps.clear();
    CHECK(pair.generate(next, 20, {.temperature = 0}).outcome.accepted_tokens > 0);
    CHECK(pair.watched->steps.at(0).tokens < 20);
}

TEST_CASE("a draft model that is wrong or slow changes no token, and costs under 3%") {
    const auto [name, cost] =
        GENERATE(table<std::string, double>({{"gemma2", 0.1}, {"qwen3_5", 0.1}, {"qwen3", 1.0}}));
    CAPTURE(name);
    const Tiny tiny(seeded_case("qwen3"));
    const Model small = seeded_case(name);
    DraftedByModel pair(tiny.model, small, tiny.cpu(), cost);
    const SamplingOptions sampling{.seed = 3};
    CHECK(pair.generate(counting(40), 700, sampling).tokens ==
          Drafting(tiny.model, tiny.cpu(), Speculation::off, {.batch = 32})
              .generate(counting(40), 700, sampling)
              .tokens);
    CHECK_FALSE(pair.watched->steps.empty());
    CHECK(static_cast<double>(pair.scheduler->load().steps) +
              cost * static_cast<double>(pair.watched->steps.size()) <
          1.03 * 700);
}

TEST_CASE("a draft model must have the model's tokens") {
    CHECK_NOTHROW(check_same_vocabulary(seeded_case("qwen3"), seeded_case("gemma2")));
    CHECK_THROWS_WITH(check_same_vocabulary(seeded_case("qwen3"), tiny_model()),
                      has_text("cannot draft for") && has_text("the same family"));
}
