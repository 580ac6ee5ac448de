#include <cmath>
#include <future>
#include <latch>

#include "../decode/tiny_engine.hpp"
#include "loaded_model.hpp"
#include "sampling_values.hpp"

using namespace backplane;
using namespace backplane::test;

namespace {

struct Service : Tiny {
    static Request greedy(const Tokens &prompt, size_t max_tokens) {
        return {
            .prompt = {.tokens = prompt}, .max_tokens = max_tokens, .sampling = {.temperature = 0}};
    }

    const OpenedModel opened{model};
};

} // namespace

TEST_CASE_METHOD(Service, "callers on several threads share steps, and each gets its own tokens") {
    constexpr size_t caller_count = 4;
    constexpr size_t length = 30;
    Engine engine(model, GENERATE(false, true) ? gpus() : cpu(),
                  {.sequences = caller_count, .threads = 1, .shares_cache = true});
    LoadedModel loaded(opened, engine);

    std::latch all_started(caller_count);
    std::vector<Tokens> expected;
    std::vector<std::future<Tokens>> answers;
    for (size_t caller = 0; caller < caller_count; ++caller) {
        const Tokens prompt = random_tokens(5);
        expected.push_back(greedy_tokens(alone, prompt, length));
        answers.push_back(std::async(std::launch::async, [&, prompt] {
            Tokens tokens;
            const auto own_thread = std::this_thread::get_id();
            loaded.generate(greedy(prompt, length), [&](const Token &token) {
                if (tokens.empty()) {
                    all_started.arrive_and_wait();
                }
                tokens.push_back(token.sampled.id);
                return std::this_thread::get_id() == own_thread;
            });
            return tokens;
        }));
    }
    for (size_t caller = 0; caller < caller_count; ++caller) {
        CHECK(answers[caller].get() == expected[caller]);
    }
    CHECK(loaded.queue().status().load.steps < 2 * length);
}

TEST_CASE_METHOD(Service, "a handler that stops or throws ends only its own answer") {
    Engine engine(model, cpu(), {.threads = 1, .shares_cache = true});
    LoadedModel loaded(opened, engine);
    const Request request = greedy({3, 4}, 9);

    const Finished stopped = loaded.generate(request, [](const Token &) { return false; });
    CHECK(stopped.reason == FinishReason::cancelled);
    CHECK(stopped.usage.generated_tokens == 1);
    CHECK_THROWS_AS(loaded.generate(request, [](const Token &) -> bool { throw 7; }), int);

    const Finished whole = loaded.generate(request, [](const Token &) { return true; });
    CHECK(whole.reason == FinishReason::max_tokens);
    CHECK(whole.usage.prompt_tokens == 2);
    CHECK(whole.usage.generated_tokens == 9);
}

TEST_CASE_METHOD(Service, "a cancelled request frees its place at once, and still finishes") {
    Engine engine(model, cpu(), {.threads = 1, .shares_cache = true});
    LoadedModel loaded(opened, engine, 1);
    const std::vector requests = {greedy({3, 4}, 2)};
    std::vector<FinishReason> reasons;
    const auto note = [&](size_t, const Event &event) {
        if (const Finished *finished = std::get_if<Finished>(&event)) {
            reasons.push_back(finished->reason);
        }
        return true;
    };
    const auto tickets = loaded.submit(requests, 1, note);
    CHECK_THROWS_AS(loaded.submit(requests, 1, note), QueueFull);
    loaded.queue().cancel(tickets);
    loaded.submit(requests, 1, note);
    loaded.queue().work_until([&] { return reasons.size() == 2; });
    CHECK(reasons == std::vector{FinishReason::cancelled, FinishReason::max_tokens});

    loaded.queue().stop();
    CHECK_THROWS_AS(loaded.submit(requests, 1, note), QueueClosed);
}

TEST_CASE_METHOD(Service, "the scores of a prompt come first, and are those of its logits") {
    Engine engine(model, cpu(), {.threads = 1, .shares_cache = true});
    LoadedModel loaded(opened, engine);
    const Tokens prompt = random_tokens(6);
    Request request = greedy(prompt, GENERATE(0, 1));
    request.logprobs = 2;
    request.scores_prompt = true;
    std::vector<Event> events;
    loaded.submit({&request, 1}, 1, [&](size_t, Event event) {
        events.push_back(std::move(event));
        return true;
    });
    loaded.queue().work_until([&] { return events.size() == 2 + request.max_tokens; });

    const std::vector<Token> &scores = std::get<PromptScores>(events.front()).tokens;
    REQUIRE(scores.size() == prompt.size() - 1);
    for (size_t index = 0; index < scores.size(); ++index) {
        alone.truncate(0, 0);
        const Prediction prediction =
            alone.prefill(0, std::span(prompt).first(index + 1), Logits::all);
        double sum = 0;
        for (const float logit : prediction.logits()) {
            sum += std::exp(logit);
        }
        const int32_t id = prompt[index + 1];
        CHECK(scores[index].sampled.id == id);
        CHECK_THAT(scores[index].sampled.logprob,
                   WithinAbs(prediction.logits()[id] - std::log(sum), BP_TOLERANCE_ATTENTION));
        REQUIRE(scores[index].top.size() == 2);
        CHECK(scores[index].top.front().id == prediction.best());
    }
}

TEST_CASE("an answer follows its grammar after the reasoning, also when it is resumed") {
    Model model = tiny_model();
    StringList tokens = model.metadata.get_strings("tokenizer.ggml.tokens");
    StringList renamed;
    for (size_t id = 0; id < tokens.size(); ++id) {
        renamed.push_back(id == 0 ? "</think>" : tokens[id]);
    }
    model.metadata.set("tokenizer.ggml.tokens", renamed);
    model.metadata.set("tokenizer.ggml.eos_token_id", 2U);
    const Tiny tiny(model);
    const OpenedModel opened(model);
    Engine engine(model, tiny.cpu(), {.threads = 1, .shares_cache = true});
    LoadedModel loaded(opened, engine);

    Request request{.prompt = {"<think>", {4, 5}},
                    .reply = {.splits_reasoning = true},
                    .logprobs = 0,
                    .grammar = GrammarSource{GrammarSource::Kind::regex, "yes"},
                    .reasoning_budget = 3};
    request.sampling.biases = std::map<int32_t, float>{{0, -100.0f}}; // It would reason for ever.
    ReplyText text;
    const auto add = [&](const Token &token) {
        text += token.text;
        return true;
    };
    const Finished finished = loaded.generate(request, add);
    CHECK(text.answer == "yes");
    CHECK(finished.reason == FinishReason::end_token);
    CHECK(finished.usage.reasoning_tokens == 4);
    REQUIRE(finished.end_token);
    CHECK(finished.end_token->sampled.id == 2);

    text = {};
    request.resumed = {4, 0, *opened.tokenizer().find("y")};
    request.reply.stops = {"zz", "s"};
    CHECK(loaded.generate(request, add).stop == "s");
    CHECK(text.answer == "e");
}

TEST_CASE("a model's recommended sampling is read whatever types its keys have") {
    Metadata metadata;
    metadata.set("general.sampling.temp", "0.5");
    metadata.set("general.sampling.top_k", 20.0f);
    metadata.set("general.sampling.top_p", 1U);
    metadata.set("general.sampling.min_p", 0.25f);
    metadata.set("general.sampling.penalty_repeat", 1.5f);
    metadata.set("general.sampling.penalty_last_n", -1.0f);
    const SamplingOptions options = recommended_sampling(metadata);
    CHECK(options.temperature == 0.5f);
    CHECK(options.top_k == 20);
    CHECK(options.top_p == 1);
    CHECK(options.min_p == 0.25f);
    CHECK(options.repeat_penalty == 1.5f);
    CHECK(options.repeat_window == UINT32_MAX);

    metadata.set("general.sampling.temp", "warm");
    metadata.set("general.sampling.top_k", -1.0f);
    metadata.set("general.sampling.penalty_repeat", 0.0f);
    const SamplingOptions odd = recommended_sampling(metadata);
    CHECK(odd.temperature == 0.8f);
    CHECK(odd.top_k == 0);
    CHECK(odd.repeat_penalty == 1);
}
