// Pages and their scheduling. Whatever is shared, saved, lost or guessed on the way, each request
// must see the logits of its own text, computed afresh.
#include <deque>
#include <set>

#include "seeded_model.hpp"
#include "tiny_engine.hpp"
#include "watched_engine.hpp"

using namespace backplane;
using namespace backplane::test;

namespace {

using Pages = std::vector<uint32_t>;

struct OneGroup : Sequences {
    OneGroup(PageGroup group, uint32_t size) : Sequences({&group, 1}, {&size, 1}, 256) {}

    // Returns the pages that were copied from and to.
    Pages append(uint32_t sequence, size_t tokens) {
        REQUIRE(fits(sequence, tokens));
        std::vector<PageCopy> copies;
        grow({sequence, tokens}, copies);
        slide_windows(sequence);
        return copies.empty() ? Pages() : Pages{copies[0].from, copies[0].to};
    }

    bool fits(uint32_t sequence, size_t tokens) const {
        return has_room(std::vector<Growth>{{sequence, tokens}});
    }

    Pages table(uint32_t sequence) const {
        return {pages(sequence, 0).begin(), pages(sequence, 0).end()};
    }

    size_t free() const { return pool(0).free_count(); }
};

// A request, and all that it was told.
struct Client {
    explicit Client(Tokens text) : prompt(std::move(text)) {}

    GenerationRequest request(size_t max_tokens) {
        return {.prompt = prompt,
                .max_tokens = max_tokens,
                .sampling = {.temperature = 0, .banned = banned},
                .candidates = SIZE_MAX,
                .cache_scope = scope,
                .on_token =
                    [this](int32_t token, const Prediction &prediction) {
                        tokens.push_back(token);
                        logits.assign(prediction.logits().begin(), prediction.logits().end());
                        return tokens.size() < stop_after;
                    },
                .on_end = [this](const Outcome &ended) { outcome = ended; }};
    }

    Tokens text() const { return joined(prompt, tokens); }

    static Tokens joined(Tokens first, const Tokens &second) {
        first.insert(first.end(), second.begin(), second.end());
        return first;
    }

    Tokens prompt;
    Tokens banned;
    std::string scope;
    size_t stop_after = SIZE_MAX;

    Tokens tokens;
    std::vector<float> logits; // that the last token was chosen from
    std::optional<Outcome> outcome;
};

constexpr int32_t turn_end = 2;

bool ends_turn(int32_t token) {
    return token == turn_end;
}

struct Scheduling : Tiny {
    using Tiny::Tiny;

    Tokens words(size_t count) {
        Tokens tokens = random_tokens(count);
        std::ranges::replace(tokens, turn_end, turn_end + 1);
        return tokens;
    }

    Tokens turn(size_t count) { return Client::joined(words(count - 1), {turn_end}); }

    void check(const Client &client) {
        const Tokens text = client.text();
        check_as_alone(client.logits, std::span(text).first(text.size() - 1));
    }
};

// Each kind of page group: whole contexts, windows, and recurrent states.
const std::vector<std::string> kinds_of_memory = {"qwen3", "gemma2", "qwen3_5"};

struct ChainedEngine : WatchedEngine {
    ChainedEngine(const Scheduling &fixture, const EngineOptions &options)
        : WatchedEngine(fixture.model, fixture.cpu(), options, 3) {}
};

// A scheduler whose clock goes by the work done, as on a device that reads so many tokens a second
// and takes as long for a step as for 8 tokens.
struct TimedScheduler : TestScheduler {
    TimedScheduler(WatchedEngine &watched, double tokens_per_second)
        : TestScheduler(watched.engine, {}, [&watched, tokens_per_second] {
              double tokens = 0;
              for (const WatchedPipeline::Step &step : watched.pipeline->steps) {
                  tokens += 8 + step.tokens;
              }
              return std::chrono::steady_clock::time_point(std::chrono::microseconds(
                  static_cast<int64_t>(1e6 * tokens / tokens_per_second)));
          }) {}
};

} // namespace

TEST_CASE("pages are dealt as sequences grow, and the lowest that is free goes first") {
    OneGroup sequences({}, 6);
    sequences.append(0, 64);
    sequences.append(1, 65);
    sequences.append(0, 65);
    CHECK(sequences.table(0) == Pages{0, 3, 4});
    CHECK(sequences.table(1) == Pages{1, 2});
    CHECK(sequences.fits(1, 127));
    CHECK_FALSE(sequences.fits(1, 128));

    sequences.truncate(0, 0);
    sequences.append(1, 191);
    CHECK(sequences.table(1) == Pages{1, 2, 0, 3});
}

TEST_CASE("a shared page is copied by the first that writes to it, and freed by the last") {
    OneGroup sequences({}, 3);
    sequences.append(0, 100);
    const uint32_t copy = sequences.copy(0);
    CHECK(sequences.free() == 1);
    CHECK_FALSE(sequences.fits(copy, 29));
    CHECK(sequences.append(copy, 1) == Pages{1, 2});
    CHECK(sequences.append(0, 1).empty());
    CHECK(sequences.table(copy) == Pages{0, 2});

    sequences.truncate(0, 0);
    CHECK(sequences.free() == 1);
    sequences.truncate(copy, 0);
    CHECK(sequences.free() == 3);
}

TEST_CASE("a window holds only the pages that it sees, and rewinds only within them") {
    OneGroup sequences({.window = 100}, 3);
    for (int step = 0; step < 1000; ++step) {
        sequences.append(0, 1);
        REQUIRE(sequences.can_rewind(0, step));
    }
    CHECK(sequences.free() == 1); // positions 896 to 999
    CHECK(sequences.truncate(0, 995) == 995);
    CHECK(sequences.truncate(0, 994) == 0);
    CHECK(sequences.free() == 3);
}

TEST_CASE("a state is one page, which is copied when it is saved and cannot rewind") {
    OneGroup sequences({.kind = BP_CACHE_STATE}, 2);
    sequences.append(0, 128);
    const uint32_t saved = sequences.copy(0);
    CHECK(sequences.append(0, 200) == Pages{0, 1});
    CHECK(sequences.table(0) == Pages{1});
    CHECK(sequences.truncate(0, 327) == 0);
    CHECK(sequences.truncate(saved, 128) == 128);
}

TEST_CASE_METHOD(Scheduling, "running ahead changes neither the tokens nor what is kept") {
    const bool samples = GENERATE(false, true);
    Client plain(words(50));
    const Tokens greedy = greedy_tokens(alone, plain.prompt, 30);
    REQUIRE(std::set(greedy.begin(), greedy.end()).size() > 4);

    size_t max_tokens = 30;
    size_t count = 30;
    StopReason reason = StopReason::length;
    SECTION("up to a length") {}
    SECTION("where the best token is banned") {
        plain.banned = {greedy[5]};
    }
    SECTION("when asked to stop") {
        plain.stop_after = count = 15;
        reason = StopReason::asked;
    }
    SECTION("until the context is full") {
        max_tokens = SIZE_MAX;
        count = alone.context() - plain.prompt.size() + 1;
        reason = StopReason::context_full;
    }
    Client guessed = plain;
    TestScheduler(alone).generate(plain.request(max_tokens));

    Engine engine(model, gpus(), {.candidates = 2, .threads = 1, .samples_on_device = samples});
    TestScheduler scheduler(engine);
    GenerationRequest request = guessed.request(max_tokens);
    size_t steps_ahead = 0;
    request.on_token = [&, own = request.on_token](int32_t token, const Prediction &prediction) {
        const bool was_taken_back = token != prediction.best();
        steps_ahead += was_taken_back || scheduler.load().held_tokens > guessed.text().size();
        return own(token, prediction);
    };
    CHECK(scheduler.generate(request).reason == reason);
    CHECK(steps_ahead >= count - 1);
    CHECK(guessed.tokens == plain.tokens);
    CHECK(guessed.tokens.size() == count);
    CHECK(std::ranges::find_first_of(guessed.tokens, plain.banned) == guessed.tokens.end());

    Client next(guessed.text());
    next.prompt.resize(std::min<size_t>(next.prompt.size(), engine.context()));
    CHECK(scheduler.generate(next.request(1)).cached_tokens == next.prompt.size() - 1);
    check(next);
}

TEST_CASE_METHOD(Scheduling, "answers go on in the steps that a long prompt takes") {
    Engine engine(model, cpu(), {.batch = 16, .sequences = 2, .threads = 1, .shares_cache = true});
    TestScheduler scheduler(engine);
    Client early(words(4));
    Client late(words(150));
    scheduler.add(early.request(100));
    scheduler.step();
    scheduler.add(late.request(1));
    while (!late.outcome) {
        scheduler.step();
    }
    CHECK(early.tokens.size() == 1 + 150 / 15);
    check(early);
    check(late);
}

TEST_CASE("a slow device cuts a long prompt short while others wait, and a fast one does not") {
    Scheduling fixture(tiny_model(2048));
    WatchedEngine watched(fixture.model, fixture.cpu(),
                          {.sequences = 4, .threads = 1, .shares_cache = true});
    const bool is_slow = GENERATE(false, true);
    TimedScheduler scheduler(watched, is_slow ? 500 : 30000);
    const auto largest_step = [&] {
        return std::ranges::max(watched.pipeline->steps, {}, &WatchedPipeline::Step::tokens).tokens;
    };
    Client brief(fixture.words(10));
    Client lengthy(fixture.words(1600));

    SECTION("beside an answer") {
        scheduler.add(brief.request(60));
        scheduler.step();
        scheduler.generate(lengthy.request(1));
        // 75 tokens take 0.15 seconds on the slow one.
        CHECK(largest_step() <= (is_slow ? 75 : 512));
        CHECK(largest_step() >= (is_slow ? 60 : 512));
        fixture.check(brief);
    }
    SECTION("alone, until a short request comes") {
        Client next_lengthy(fixture.words(1600));
        scheduler.add(lengthy.request(1));
        scheduler.add(next_lengthy.request(1));
        scheduler.step();
        CHECK(largest_step() == 512);
        scheduler.add(brief.request(1));
        scheduler.step();
        CHECK(brief.outcome);
        CHECK((watched.pipeline->steps.back().tokens <= 75) == is_slow);
        scheduler.step();
        CHECK(watched.pipeline->steps.back().tokens == 512);
        scheduler.drain();
        fixture.check(brief);
    }
    fixture.check(lengthy);
}

TEST_CASE("hundreds of answers share their steps where memory is to spare") {
    const std::string memory = GENERATE(from_range(kinds_of_memory));
    CAPTURE(memory);
    Scheduling fixture(seeded_case(memory));
    WatchedEngine watched(
        fixture.model, fixture.gpus({4096}),
        {.sequences = 64, .threads = 1, .shares_cache = true, .wanted_sequences = 1024});
    TestScheduler scheduler(watched.engine, ends_turn);
    std::deque<Client> clients;
    while (clients.size() < 512) {
        scheduler.add(clients.emplace_back(fixture.words(3)).request(5));
    }
    scheduler.drain();
    CHECK(std::ranges::count(watched.pipeline->steps, 512U, &WatchedPipeline::Step::sequences) >=
          2);
    CHECK(scheduler.load().preemptions == 0);
    for (size_t index = 0; index < clients.size(); index += 37) {
        fixture.check(clients[index]);
    }
}

TEST_CASE_METHOD(Scheduling, "a prompt that is cancelled half way is not computed again") {
    Engine engine(model, cpu(), {.batch = 16, .threads = 1});
    TestScheduler scheduler(engine);
    Client client(words(150));
    const auto is_cancelled = [&] { return scheduler.load().computed_tokens >= 64; };
    CHECK(scheduler.generate(client.request(1), is_cancelled).reason == StopReason::asked);
    CHECK(client.tokens.empty());
    CHECK(scheduler.generate(client.request(1)).cached_tokens == 64);
    check(client);
}

TEST_CASE_METHOD(Scheduling, "an error in one request ends it alone") {
    Engine engine(model, cpu(), {.sequences = 3, .threads = 1, .shares_cache = true});
    TestScheduler scheduler(engine);
    Client good(words(9));
    Client bad(words(9));
    Client silent(words(9));
    GenerationRequest throwing = bad.request(9);
    throwing.on_token = [](int32_t, const Prediction &) -> bool { throw std::range_error("no"); };
    scheduler.add(good.request(9));
    scheduler.add(silent.request(0));
    CHECK_THROWS_AS(scheduler.generate(throwing), std::range_error);
    CHECK(good.tokens.size() == 9);
    CHECK(silent.outcome.value().reason == StopReason::length);
    CHECK(silent.tokens.empty());

    CHECK_THROWS_WITH(scheduler.add(Client({}).request(1)), has_text("empty"));
    CHECK_THROWS_WITH(scheduler.add(Client({30}).request(1)), has_text("no embedding"));
    CHECK_THROWS_WITH(scheduler.add(Client(words(257)).request(1)), has_text("holds 256"));
}

TEST_CASE("a conversation computes only what is new in it") {
    const std::string memory = GENERATE(from_range(kinds_of_memory));
    CAPTURE(memory);
    Scheduling fixture(seeded_case(memory));
    Engine engine(fixture.model, fixture.cpu(),
                  {.context = 512, .threads = 1, .shares_cache = true});
    TestScheduler scheduler(engine, ends_turn);
    const auto computed = [&](Client &client) {
        const uint64_t before = scheduler.load().computed_tokens;
        const size_t cached = scheduler.generate(client.request(80)).cached_tokens;
        fixture.check(client);
        CHECK(scheduler.load().computed_tokens - before == client.prompt.size() - cached + 79);
        return client.prompt.size() - cached;
    };

    const Tokens system = fixture.turn(70);
    const Tokens turns = Client::joined(system, fixture.turn(90));
    Client first(Client::joined(turns, {5, 6, 7}));
    CHECK(computed(first) == 163);

    SECTION("the next turn") {
        Client second(Client::joined(first.text(), fixture.turn(20)));
        CHECK(computed(second) == 1 + 20);
    }
    SECTION("the next turn, where the template writes the answer otherwise") {
        Client second(Client::joined(turns, Client::joined({8}, fixture.turn(40))));
        CHECK(computed(second) == 41);
    }
    SECTION("the same prompt again") {
        Client again(first.prompt);
        CHECK(computed(again) == 1);
        CHECK(again.tokens == first.tokens);
    }
    SECTION("another conversation with the same system turn") {
        Client other(Client::joined(system, Client::joined({turn_end}, fixture.turn(30))));
        CHECK(computed(other) == 31);
    }
}

TEST_CASE("requests that arrive together compute their common beginning once") {
    const std::string memory = GENERATE(from_range(kinds_of_memory));
    CAPTURE(memory);
    Scheduling fixture(seeded_case(memory));
    Engine engine(fixture.model, fixture.cpu(),
                  {.context = 512, .sequences = 4, .threads = 1, .shares_cache = true});
    TestScheduler scheduler(engine, ends_turn);
    const Tokens common = fixture.words(200);
    std::deque<Client> clients;
    for (const int32_t own : {4, 5, 6, 7}) {
        scheduler.add(clients.emplace_back(Client::joined(common, Tokens(10, own))).request(5));
    }
    scheduler.drain();
    CHECK(scheduler.load().computed_tokens == 200 + 4 * (10 + 4));
    for (const Client &client : clients) {
        fixture.check(client);
    }
}

TEST_CASE("a request takes the same steps whether or not another scope has its text") {
    const std::string memory = GENERATE(from_range(kinds_of_memory));
    const int head_start = GENERATE(0, 2, 100); // the other request waits, runs or has ended
    CAPTURE(memory, head_start);
    Scheduling fixture(seeded_case(memory));
    Engine engine(fixture.model, fixture.cpu(),
                  {.context = 512,
                   .batch = 48,
                   .sequences = 4,
                   .threads = 1,
                   .shares_cache = true,
                   .cache_tokens = 8192});
    const Tokens secret = fixture.words(150);

    const auto steps_beside = [&](const Tokens &other_prompt) {
        TestScheduler scheduler(engine, ends_turn);
        Client other(other_prompt);
        Client client(secret);
        other.scope = "other";
        scheduler.add(other.request(5));
        for (int step = 0; step < head_start; ++step) {
            scheduler.step();
        }
        CHECK(scheduler.generate(client.request(5)).cached_tokens == 0);
        fixture.check(client);
        const Scheduler::Load load = scheduler.load();

        // Each scope has kept its own copy, even where the texts are the same.
        for (Client *again : {&other, &client}) {
            CHECK(scheduler.generate(again->request(1)).cached_tokens == 149);
        }
        return std::pair(load.steps, load.computed_tokens);
    };
    CHECK(steps_beside(secret) == steps_beside(fixture.words(150)));
}

TEST_CASE_METHOD(Scheduling, "prompts share a span only if it has the same digest and place") {
    Engine engine(model, cpu(), {.sequences = 8, .threads = 1, .shares_cache = true});
    TestScheduler scheduler(engine);
    const Tokens text = words(60);
    const auto cached = [&](ptrdiff_t first, ptrdiff_t end, const std::string &digest) {
        Client client(text);
        GenerationRequest request = client.request(1);
        request.prompt.spans = {{{text.begin(), text.begin() + first}},
                                {{text.begin() + first, text.begin() + end}, digest},
                                {{text.begin() + end, text.end()}}};
        const size_t count = scheduler.generate(request).cached_tokens;
        check(client);
        return count;
    };
    CHECK(cached(20, 40, "cat") == 0);
    CHECK(cached(20, 40, "dog") == 20);
    CHECK(cached(20, 40, "cat") == 59);
    CHECK(cached(10, 40, "cat") == 10);
    CHECK(cached(20, 50, "dog") == 40);
    CHECK(cached(30, 40, "") == 20);
    CHECK(cached(5, 55, "") == 59); // it does not matter where text is cut into spans
}

TEST_CASE("when pages run out, requests wait or are computed again, and none fails") {
    // A text of phi3_long starts again in another subgraph at 129 tokens. It takes more pages and
    // longer answers for two such texts to start together and then run out.
    const std::string memory = GENERATE(from_range(kinds_of_memory), "phi3_long");
    const uint32_t extra_tokens = memory == "phi3_long" ? 128 : 0;
    const std::string executor = GENERATE("cpu", "runs ahead", "chain");
    CAPTURE(memory, executor);
    Scheduling fixture(seeded_case(memory));
    std::mt19937 &random = fixture.random;
    const EngineOptions options{.context = 384,
                                .batch = 48,
                                .sequences = 6,
                                .threads = 1,
                                .shares_cache = true,
                                .cache_tokens = 448 + extra_tokens};
    Engine single(fixture.model, executor == "cpu" ? fixture.cpu() : fixture.gpus(), options);
    ChainedEngine chain(fixture, options);
    Engine &engine = executor == "chain" ? chain.engine : single;
    std::deque<Client> clients;
    {
        TestScheduler scheduler(engine, ends_turn);
        std::set<Scheduler::Ticket> cancelled;
        while (clients.size() < 24) {
            Tokens start = clients.empty() ? Tokens() : clients[random() % clients.size()].text();
            start.resize(std::min<size_t>(start.size(), random() % 140));
            Client &client =
                clients.emplace_back(Client::joined(start, fixture.turn(1 + random() % 40)));
            client.banned = fixture.random_tokens(random() % 2);
            scheduler.add(client.request(100 + extra_tokens + random() % 100));
            for (size_t steps = random() % 30; steps > 0; --steps) {
                scheduler.step();
            }
            if (random() % 4 == 0) {
                scheduler.cancel(*cancelled.insert(random() % clients.size()).first);
            }
        }
        scheduler.drain();
        CHECK(scheduler.load().preemptions > 0);

        for (size_t ticket = 0; ticket < clients.size(); ++ticket) {
            CAPTURE(ticket);
            const Client &client = clients[ticket];
            CHECK_FALSE(client.outcome.value().error);
            CHECK((client.tokens.size() >= 100 || cancelled.contains(ticket)));
            if (!client.tokens.empty()) {
                fixture.check(client);
            }
        }
    }
    for (size_t group = 0; group < engine.sequences().group_count(); ++group) {
        const PagePool &pool = engine.sequences().pool(group);
        CHECK(pool.free_count() == pool.size());
    }
}

TEST_CASE_METHOD(Scheduling,
                 "every stage of a chain has work, in a prompt and under many clients") {
    ChainedEngine chain(*this, {.batch = 16, .sequences = 6, .threads = 1, .shares_cache = true});
    const Tokens prompt = words(100);
    check_as_alone(chain.engine.prefill(0, prompt, Logits::all), prompt);
    CHECK(std::exchange(chain.pipeline->depths, {}) == Pages{3, 3, 3, 3, 3, 2, 1});
    chain.engine.truncate(0, 0);

    TestScheduler scheduler(chain.engine);
    std::deque<Client> clients;
    while (clients.size() < 6) {
        scheduler.add(clients.emplace_back(words(5)).request(50));
    }
    scheduler.drain();
    CHECK(std::ranges::count(chain.pipeline->depths, 3U) >= 3 * 45);
    for (const Client &client : clients) {
        CHECK(client.tokens.size() == 50);
        check(client);
    }
}

TEST_CASE("without memory for new pages, old ones are reused, and only a longer text fails") {
    Scheduling fixture(seeded_case(GENERATE(from_range(kinds_of_memory))));
    ChainedEngine chain(fixture,
                        {.context = 1024, .sequences = 2, .threads = 1, .shares_cache = true});
    Scheduler scheduler(chain.engine);
    const auto answer = [&](std::initializer_list<Client *> clients) {
        for (Client *client : clients) {
            scheduler.add(client->request(4));
        }
        while (!scheduler.is_idle()) {
            scheduler.step();
        }
    };
    Client first(fixture.words(150));
    answer({&first});

    // The three pages that were used hold either of the short texts, but not both.
    chain.pipeline->has_memory = false;
    Client short_one(fixture.words(100));
    Client long_one(fixture.words(300));
    Client other_short_one(fixture.words(100));
    answer({&short_one, &long_one, &other_short_one});
    fixture.check(short_one);
    fixture.check(other_short_one);
    REQUIRE(long_one.outcome->error);
    CHECK_THROWS_WITH(std::rethrow_exception(long_one.outcome->error),
                      has_text("free one of them"));

    chain.pipeline->has_memory = true;
    Client again(long_one.prompt);
    answer({&again});
    fixture.check(again);
}
