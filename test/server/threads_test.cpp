// Many threads around one scheduler, which the preset tsan watches for races.
#include <future>

#include "../decode/tiny_engine.hpp"
#include "completion.hpp"

using namespace backplane;
using namespace backplane::server;
using namespace backplane::test;

namespace {

struct Serving : Tiny {
    CompletionRequest request(const Tokens &prompt, size_t max_tokens) const {
        return {.prompts = {{.tokens = prompt}},
                .common = {.max_tokens = max_tokens, .sampling = {.temperature = 0}},
                .stream = true};
    }

    // Leaves once it has `patience` characters.
    std::string ask(LoadedModel &loaded, const Tokens &prompt, size_t patience) const {
        Completion completion(request(prompt, answer_length), loaded);
        std::string text;
        while (const auto progress = completion.next([&] { return text.size() >= patience; })) {
            text += progress->deltas.at(0).text.answer;
            loaded.queue().status();
            if (progress->is_done) {
                break;
            }
        }
        return text;
    }

    static constexpr size_t answer_length = 40;
    const OpenedModel opened{model};
    const Tokenizer &tokenizer = opened.tokenizer();
};

} // namespace

TEST_CASE_METHOD(Serving, "clients that come and go on many threads each get their own text") {
    Engine engine(model, GENERATE(false, true) ? gpus() : cpu(),
                  {.sequences = 8, .threads = 1, .shares_cache = true, .cache_tokens = 384});
    LoadedModel loaded(opened, engine, 16);
    loaded.queue().start_thread();

    std::vector<std::string> expected;
    std::vector<std::future<std::string>> answers;
    for (size_t client = 0; client < 16; ++client) {
        const Tokens prompt = random_tokens(1 + random() % 60);
        std::string &text = expected.emplace_back();
        for (const int32_t token : greedy_tokens(alone, prompt, answer_length)) {
            text += tokenizer.piece(token);
        }
        answers.push_back(std::async(std::launch::async, [&, prompt, client] {
            ask(loaded, prompt, client);
            return ask(loaded, prompt, SIZE_MAX);
        }));
    }
    for (size_t client = 0; client < answers.size(); ++client) {
        CHECK(answers[client].get() == expected[client]);
    }
}

TEST_CASE_METHOD(Serving, "a stop reaches every client, whenever it came") {
    Engine engine(model, cpu(), {.sequences = 2, .threads = 1, .shares_cache = true});
    LoadedModel loaded(opened, engine, 8);
    loaded.queue().start_thread();
    std::vector<std::future<void>> clients;
    for (int32_t client = 0; client < 8; ++client) {
        clients.push_back(std::async(std::launch::async, [&, client] {
            for (;;) {
                ask(loaded, {client}, SIZE_MAX);
            }
        }));
    }
    while (loaded.queue().status().first_tokens < 4) {
        std::this_thread::yield();
    }
    loaded.queue().stop();
    for (std::future<void> &client : clients) {
        CHECK_THROWS_WITH(client.get(), has_text("stopping"));
    }
}
