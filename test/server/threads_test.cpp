// The server's threads around one scheduler, which the preset tsan watches for races.
#include <future>
#include <latch>
#include <list>

#include <fmt/format.h>

#include "../decode/tiny_engine.hpp"
#include "api.hpp"
#include "log.hpp"
#include "socket_client.hpp"

using namespace backplane;
using namespace backplane::server;
using namespace backplane::test;

namespace {

constexpr size_t answer_length = 40;

// Writes the id of each token and a space.
struct IdWriter : ReplyWriter {
    explicit IdWriter(bool lacks_memory) : fails(lacks_memory) {}

    void write(size_t /*answer*/, Event event, std::string &out) override {
        if (fails) {
            throw std::bad_alloc();
        }
        if (const Token *token = std::get_if<Token>(&event)) {
            out += fmt::format("{} ", token->sampled.id);
        }
    }
    void close(std::string &out) override { out += "end"; }
    void fail(const ApiError &error, std::string &out) override { out += error.code(); }

    const bool fails;
};

// Each byte of the body is a token of the prompt, and the path has the options.
Reply generate_ids(const Call &call) {
    const auto has = [&](std::string_view word) { return call.rest.find(word) != call.rest.npos; };
    if (has("reader-fails")) {
        throw std::bad_alloc();
    }
    const Request request{.prompt = {.tokens = {call.http.body.begin(), call.http.body.end()}},
                          .max_tokens = answer_length,
                          .sampling = {.temperature = 0}};
    return Generation{.requests = {request},
                      .stream = has("stream"),
                      .writer = std::make_unique<IdWriter>(has("writer-fails"))};
}

struct QuietLog {
    QuietLog() {
        set_log_sink([](LogLevel, std::string_view) {});
    }
    ~QuietLog() { set_log_sink({}); }
};

// Offers a model whose engine the test has made.
struct ReadyModel : PooledModel {
    ReadyModel(const OpenedModel &model, Engine &engine) : loaded(model, engine, 64) {}

    const OpenedModel &opened() const override { return loaded.opened(); }
    bool fits() const override { return true; }
    void load() override { generator.emplace(ServedModel{loaded}); }

    LoadedModel loaded;
};

struct NoOtherModels : ModelSource {
    std::vector<OfferedModel> list() override { return {}; }
    OfferedModel find(const std::string &name) override { throw NoSuchModel(name); }
    std::unique_ptr<PooledModel> open(const OfferedModel &offer) override {
        throw NoSuchModel(offer.name);
    }
};

struct Serving : Tiny {
    void start(Engine &engine, std::optional<ModelPool> &pool, std::optional<Api> &api,
               std::vector<Route> routes = {}) {
        routes.push_back({"POST", "/ids/", generate_ids});
        pool.emplace(source, ModelPool::Limits{}, OfferedModel{},
                     std::make_unique<ReadyModel>(opened, engine));
        api.emplace(http, *pool, Access{}, routes);
    }

    // The response to HTTP/1.0 has no chunks, and ends with its connection.
    static std::string request(std::string_view path, const Tokens &prompt) {
        return fmt::format("POST {} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{}", path, prompt.size(),
                           std::string(prompt.begin(), prompt.end()));
    }

    // Leaves once it has `patience` bytes of the body.
    std::string ask(std::string_view path, const Tokens &prompt, size_t patience = SIZE_MAX) const {
        SocketClient client(http.port(), request(path, prompt));
        client.read_through("\r\n\r\n");
        return client.read(patience);
    }

    std::string health() const {
        return SocketClient(http.port(), "GET /health HTTP/1.0\r\n\r\n").read();
    }

    const QuietLog quiet;
    NoOtherModels source;
    const OpenedModel opened{model};
    HttpServer http{"127.0.0.1", 0};
};

} // namespace

TEST_CASE_METHOD(Serving, "clients that come and go on many threads each get their own text") {
    Engine engine(model, GENERATE(false, true) ? gpus() : cpu(),
                  {.sequences = 8, .threads = 1, .shares_cache = true, .cache_tokens = 384});
    std::optional<ModelPool> pool;
    std::optional<Api> api;
    start(engine, pool, api);

    std::vector<std::string> expected;
    std::vector<std::future<std::string>> answers;
    for (size_t client = 0; client < 16; ++client) {
        const Tokens prompt = random_tokens(1 + random() % 60);
        expected.push_back(
            fmt::format("{} end", fmt::join(greedy_tokens(alone, prompt, answer_length), " ")));
        answers.push_back(std::async(std::launch::async, [this, prompt, client] {
            ask("/ids/stream", prompt, 3 * client);
            SocketClient(http.port(), request("/ids/", prompt));
            SocketClient(http.port(), "GET /metrics HTTP/1.0\r\n\r\n").read();
            return ask(client % 2 == 0 ? "/ids/stream" : "/ids/", prompt);
        }));
    }
    for (size_t client = 0; client < answers.size(); ++client) {
        CHECK(answers[client].get() == expected[client]);
    }
}

TEST_CASE_METHOD(Serving, "a stop reaches every client, whenever it came") {
    Engine engine(model, cpu(), {.sequences = 2, .threads = 1, .shares_cache = true});
    std::optional<ModelPool> pool;
    std::optional<Api> api;
    start(engine, pool, api);
    std::list<SocketClient> clients;
    for (int32_t client = 0; client < 48; ++client) {
        clients.emplace_back(http.port(), request("/ids/stream", {client % 8}));
    }
    for (SocketClient &client : clients) {
        client.read_through("\r\n\r\n");
    }
    api.reset();
    for (SocketClient &client : clients) {

        CHECK_THAT(client.read(), has_text("stopping") || has_text("end"));
    }
}

TEST_CASE_METHOD(Serving, "a failed allocation fails one request") {
    Engine engine(model, cpu(), {.sequences = 2, .threads = 1, .shares_cache = true});
    std::optional<ModelPool> pool;
    std::optional<Api> api;
    start(engine, pool, api);
    SocketClient other(http.port(), request("/ids/stream", {1}));
    for (const char *path :
         {"/ids/reader-fails", "/ids/writer-fails", "/ids/stream,writer-fails"}) {
        CHECK_THAT(ask(path, {1}), has_text("out_of_memory"));
    }
    CHECK(other.read().ends_with("end"));
    CHECK_THAT(health(), has_text(" 200 "));
}

TEST_CASE_METHOD(Serving, "health is answered while every reader is busy") {
    Engine engine(model, cpu(), {.threads = 1});
    std::latch released(1);
    const auto wait = [&](const Call &) {
        released.wait();
        return HttpResponse{"released"};
    };
    std::optional<ModelPool> pool;
    std::optional<Api> api;
    start(engine, pool, api, {{"POST", "/wait", wait}});
    std::list<SocketClient> clients;
    for (int i = 0; i < 32; ++i) {
        clients.emplace_back(http.port(), request("/wait", {}));
    }
    CHECK_THAT(health(), has_text(" 200 "));
    released.count_down();
    CHECK(clients.back().read().ends_with("released"));
}

TEST_CASE_METHOD(Serving, "requests that arrive together start in one step, with one wake-up") {
    Engine engine(model, cpu(), {.sequences = 4, .threads = 1, .shares_cache = true});
    std::atomic<size_t> wake_ups = 0;
    std::latch finished(3);
    LoadedModel loaded(opened, engine);
    loaded.queue().start_thread([&] { ++wake_ups; });
    {
        const RequestQueue::Expectation expectation(loaded.queue(), std::chrono::minutes(1));
        for (const int32_t token : {1, 2, 3}) {
            const Request one{.prompt = {.tokens = {token}}, .max_tokens = 1};
            loaded.submit({&one, 1}, 1, [&](size_t, const Event &event) {
                finished.count_down(std::holds_alternative<Finished>(event) ? 1 : 0);
                return true;
            });
            std::this_thread::sleep_for(std::chrono::milliseconds(20));
        }
    }
    finished.wait();
    loaded.queue().stop();
    CHECK(loaded.queue().status().load.steps == 1);
    CHECK(wake_ups == 1);
}
