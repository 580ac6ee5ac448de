#include <cstdlib>
#include <future>
#include <latch>
#include <limits>
#include <sstream>

#include "../cli/chat_model.hpp"
#include "backplane/backplane.h"
#include "host_runs.hpp"

namespace backplane::test {
namespace {

using Ids = std::vector<int32_t>;

template <class T>
using Owned = std::unique_ptr<T, void (*)(T *)>;

// Throws the message of a call that fails.
template <class Function, class... Arguments>
void call(Function function, Arguments... arguments) {
    bp_error error{};
    if (function(arguments..., &error) != BP_OK) {
        throw std::runtime_error(error.message);
    }
}

template <class T, class Function, class... Arguments>
Owned<T> make(void (*release)(T *), Function function, Arguments... arguments) {
    T *result = nullptr;
    call(function, arguments..., &result);
    return {result, release};
}

Ids ids_of(const Owned<bp_tokens> &tokens) {
    return {tokens->ids, tokens->ids + tokens->count};
}

struct Generated {
    std::function<bool()> after_chunk = [] { return true; };
    Ids tokens{};
    std::string text{};
    std::string reasoning{};
    bp_outcome outcome{.struct_size = sizeof(bp_outcome)};
    std::vector<float> logprobs{};
    nlohmann::json top_logprobs{}; // as `run --logprobs` prints them
};

Generated generate(bp_model *model, const Ids &prompt, bp_request request, Generated result = {}) {
    request.struct_size = sizeof request;
    request.prompt = prompt.data();
    request.prompt_count = prompt.size();
    request.context = &result;
    request.on_chunk = [](void *context, const bp_chunk *chunk) {
        Generated &so_far = *static_cast<Generated *>(context);
        so_far.tokens.push_back(chunk->token);
        so_far.text.append(chunk->text, chunk->text_size);
        so_far.reasoning.append(chunk->reasoning, chunk->reasoning_size);
        so_far.logprobs.push_back(chunk->logprob);
        nlohmann::json &top = so_far.top_logprobs.emplace_back();
        for (uint32_t rank = 0; rank < chunk->top_count; ++rank) {
            top.push_back(
                {{"id", chunk->top_tokens[rank]}, {"logprob", chunk->top_logprobs[rank]}});
        }
        return so_far.after_chunk();
    };
    call(bp_generate, model, &request, &result.outcome);
    return result;
}

struct Library {
    Library() {
        set_variable(settings_variable, directory.path());
        set_variable(cache_variable, directory.path());
        write_gguf(chat_model(), path);
        runtime = open();
    }

    static Owned<bp_runtime> open(std::vector<const char *> settings = {}) {
        settings.push_back(nullptr);
        const bp_runtime_options options{sizeof options, BP_KIND_CPU, settings.data()};
        return make(bp_runtime_free, bp_runtime_open, &options);
    }

    Owned<bp_model> load(bp_model_options options = {}, bp_runtime *other = nullptr) const {
        options.struct_size = sizeof options;
        options.threads = 1;
        return make(bp_model_free, bp_model_load, other ? other : runtime.get(), path.c_str(),
                    &options);
    }

    // The example, or `host`, with no GPU.
    RunResult run(const Words &command) const {
        return run_program(command, {.environment = {{"BACKPLANE_PLUGINS_DISABLE", "cuda,vulkan"},
                                                     {"BACKPLANE_THREADS", "1"},
                                                     {is_windows ? "PATH" : "LD_LIBRARY_PATH",
                                                      build_path(is_windows ? "bin" : "lib")}}});
    }

    nlohmann::json ask_host(const std::string &command, const Words &more) const {
        return output_of(
            run(joined({build_path("bin/host"), command, "-m", path, "--json"}, more)));
    }

    TemporaryDirectory directory;
    std::string path = directory / "chat.gguf";
    Owned<bp_runtime> runtime{nullptr, bp_runtime_free};
    Ids prompt = {1, 2, 3, 0, 9};
};

TEST_CASE_METHOD(Library, "the library embeds and ranks as the command line does") {
    const Owned<bp_model> generator = load();
    const bool ranks = GENERATE(false, true);
    path = directory / "encoder";
    REQUIRE(run({build_path("test/bin/generate-encoder"),
                 ranks ? "bert-reranker" : "embeddinggemma", path})
                .status == 0);
    const Owned<bp_model> model = load();
    const bp_model_info &info = *bp_model_describe(model.get());
    CHECK(info.kind == (ranks ? BP_MODEL_KIND_RERANKER : BP_MODEL_KIND_EMBEDDER));
    CHECK(info.dimensions == (ranks ? 1 : 128));

    const std::string long_text(999, '?');
    std::vector<bp_text> texts = {{"a cat", 5}, {long_text.data(), long_text.size()}};
    bp_embed_request request{.struct_size = sizeof request,
                             .texts = {texts.data(), 2, sizeof(bp_text)},
                             .prompt_name = ranks ? nullptr : "query",
                             .query = "who",
                             .dimensions = ranks ? 0U : 8U};
    const auto function = ranks ? bp_rerank : bp_embed;
    std::vector<float> numbers(ranks ? 2 : 16);
    const auto ask = [&](auto asked, bp_model *target, size_t capacity) {
        call(asked, target, &request, numbers.data(), capacity);
    };
    CHECK_THROWS_WITH(ask(function, model.get(), numbers.size()), has_text("text 1 has 10"));
    request.flags = BP_EMBED_TRUNCATE;
    CHECK_THROWS_WITH(ask(function, model.get(), 1), has_text("its place holds 1"));
    CHECK_THROWS_WITH(ask(function, generator.get(), 16), has_text("generates text"));
    CHECK_THROWS_WITH(generate(model.get(), prompt, {}), has_text("call bp_embed"));
    ask(function, model.get(), numbers.size());

    const Words own =
        ranks ? Words{"--query", "who"} : Words{"--prompt-name", "query", "--dimensions", "8"};
    std::vector<float> expected;
    for (const auto &row :
         ask_host("embed", joined({"-p", "a cat", "-p", long_text, "--truncate"}, own))) {
        for (const float number :
             ranks ? nlohmann::json::array({row["score"]}) : row["embedding"]) {
            expected.push_back(number);
        }
    }
    CHECK(numbers == expected);
}

TEST_CASE("the library has a SONAME, and exports only what its header declares") {
    SKIP_ON_WINDOWS("it reads ELF files");
    const std::string library = build_path("lib/libbackplane.so");
    CHECK_THAT(run_program({"readelf", "--dynamic", library}).out, has_text("[libbackplane.so.0]"));
    const std::string header = read_file(API_SOURCE_DIRECTORY "/include/backplane/backplane.h");
    std::istringstream symbols(
        run_program({"nm", "--dynamic", "--defined-only", "--format=just-symbols", library}).out);
    size_t count = 0;
    for (std::string symbol; symbols >> symbol; ++count) {
        CHECK(symbol.starts_with("bp_"));
        CHECK_THAT(header, has_text(symbol + "("));
    }
    CHECK(count > 10);
    CHECK(bp_api_version() == BP_API_VERSION);
    CHECK_THAT(run_host({"--version"}).out, has_text(bp_release()));
}

TEST_CASE_METHOD(Library, "devices and plugins are listed") {
    const bp_device_info *device = bp_runtime_device(runtime.get(), 0);
    REQUIRE(device);
    CHECK(std::string(device->id) == "cpu0");
    CHECK((device->kind == BP_KIND_CPU && device->is_default && device->memory_total > 0));
    CHECK_FALSE(bp_runtime_device(runtime.get(), 99));

    write_file(directory / native_name("plugins/empty.so"), "");
    const std::string setting = "plugins.path=" + (directory / "plugins").string();
    const auto bare = open({setting.c_str()});
    const bp_plugin_info *plugin = bp_runtime_plugin(bare.get(), 0);
    REQUIRE(plugin);
    CHECK(std::string(plugin->status) == "invalid");
    CHECK(std::string(plugin->reason) != "");
    CHECK_FALSE(bp_runtime_device(bare.get(), 0));
    CHECK_THROWS(load({}, bare.get()));
}

TEST_CASE_METHOD(Library, "the library gives the tokens that the command line gives") {
    const auto model = load();
    runtime.reset();
    CHECK(bp_model_describe(model.get())->context == 256);
    CHECK_THAT(bp_model_describe(model.get())->placement, has_text("cpu0"));

    const auto run = ask_host("run", {"-p", "abc us", "-n", "24", "-s", "7", "--temp", "1.5"});
    const Ids ids = ids_of(make(bp_tokens_free, bp_tokenize, model.get(), "abc us", 6, 0));
    CHECK(ids == run.at("prompt_tokens").get<Ids>());
    CHECK(make(bp_tokens_free, bp_detokenize, model.get(), ids.data(), ids.size())->text ==
          std::string("abc us"));

    const bp_request request{
        .max_tokens = 24, .seed = 7, .temperature = 1.5, .top_k = 40, .top_p = 0.95, .min_p = 0.05};
    const Generated first = generate(model.get(), ids, request);
    CHECK(first.tokens == run.at("tokens").get<Ids>());
    CHECK(first.text == run.at("text").get<std::string>());
    CHECK(first.outcome.stop == BP_STOP_LENGTH);
    CHECK(first.outcome.generated_tokens == 24);
    CHECK(generate(model.get(), ids, request).outcome.cached_tokens == ids.size() - 1);
    CHECK(generate(model.get(), ids, {}).outcome.stop == BP_STOP_CONTEXT);
}

TEST_CASE_METHOD(Library, "the library applies a chat template, and splits off reasoning") {
    const bp_message messages[] = {{"system", "b"}, {"user", "c"}};
    bp_chat chat{.struct_size = sizeof chat, .messages = {messages, 2, sizeof(bp_message)}};
    const auto apply = [&](const char *source) {
        return make(bp_tokens_free, bp_apply_chat_template, load({.chat_template = source}).get(),
                    &chat);
    };
    CHECK(apply(nullptr)->text == std::string("s b u c a "));
    CHECK_THROWS_WITH(apply("{% do 1 %}"), has_text("line 1: the tag 'do'"));
    chat.flags = BP_CHAT_NO_GENERATION_PROMPT | BP_CHAT_REASONING_OFF;
    chat.reasoning_effort = "low";
    CHECK(apply("{{ add_generation_prompt, enable_thinking, reasoning_effort }}")->text ==
          std::string("(False, False, 'low')"));

    // The first token of the answer is made to open the reasoning, and then to end the text.
    const int32_t first = generate(load().get(), prompt, {.max_tokens = 1}).tokens.at(0);
    Model thinker = chat_model();
    StringList tokens;
    for (const StringList &usual = thinker.metadata.get_strings("tokenizer.ggml.tokens");
         tokens.size() < usual.size();) {
        tokens.push_back(std::ssize(tokens) == first ? "<think>" : usual[tokens.size()]);
    }
    thinker.metadata.set("tokenizer.ggml.tokens", tokens);
    write_gguf(thinker, path);
    const Generated split =
        generate(load().get(), prompt, {.flags = BP_GENERATE_SPLIT_REASONING, .max_tokens = 9});
    CHECK(split.text == "");
    CHECK(split.reasoning != "");
    CHECK_THAT(generate(load().get(), prompt, {.max_tokens = 9}).text, has_text(split.reasoning));

    thinker.metadata.set("tokenizer.ggml.eos_token_id", static_cast<uint32_t>(first));
    write_gguf(thinker, path);
    CHECK(generate(load().get(), prompt, {}).outcome.stop == BP_STOP_END);
}

TEST_CASE_METHOD(Library, "a generation can be stopped, and the model goes on") {
    const auto model = load();
    const Ids expected = generate(model.get(), prompt, {.max_tokens = 8}).tokens;
    const auto cancel_from_another_thread = [&] {
        std::async(std::launch::async, bp_cancel, model.get()).get();
        return true;
    };
    for (const Generated &plan :
         {Generated{[] { return false; }}, Generated{cancel_from_another_thread}}) {
        const Generated stopped = generate(model.get(), prompt, {}, plan);
        CHECK(stopped.outcome.stop == BP_STOP_CANCELLED);
        CHECK(stopped.tokens.size() == 1);
    }
    const auto reenter = [&] { return generate(model.get(), prompt, {}).tokens.empty(); };
    CHECK_THROWS_WITH(generate(model.get(), prompt, {}, {reenter}), has_text("generating already"));

    bp_cancel(model.get());
    CHECK(generate(model.get(), prompt, {.max_tokens = 8}).tokens == expected);
}

TEST_CASE_METHOD(Library, "the library has stop strings and log-probabilities") {
    const auto model = load();
    const auto run =
        ask_host("run", {"-p", "abc us", "-n", "24", "--temp", "0", "--logprobs", "3"});
    const Ids ids = run.at("prompt_tokens").get<Ids>();
    const Generated whole = generate(model.get(), ids, {.max_tokens = 24, .top_logprobs = 3});
    CHECK(whole.top_logprobs == run.at("logprobs"));
    CHECK(whole.logprobs.at(5) == run.at("logprobs")[5][0].at("logprob").get<float>());

    const std::string stop = whole.text.substr(9, 4);
    const char *const stops[] = {"never", stop.c_str(), nullptr};
    const Generated stopped = generate(model.get(), ids, {.max_tokens = 24, .stop = stops});
    CHECK(stopped.text == whole.text.substr(0, whole.text.find(stop)));
    CHECK(stopped.outcome.stop == BP_STOP_STRING);
}

TEST_CASE_METHOD(Library, "the library follows a grammar in each language") {
    Model with_end = chat_model();
    with_end.metadata.set("tokenizer.ggml.eos_token_id", uint32_t{29});
    write_gguf(with_end, path);
    const auto model = load();
    const auto text_of = [&](const char *grammar, uint64_t kind) {
        const Generated result =
            generate(model.get(), prompt, {.grammar = grammar, .grammar_kind = kind});
        CHECK(result.outcome.stop == BP_STOP_END);
        return result.text;
    };
    CHECK(text_of(R"(root ::= "cab" " us"{2})", BP_GRAMMAR_GBNF) == "cab us us");
    CHECK(text_of(R"(start: "sub" /a/~3)", BP_GRAMMAR_LARK) == "subaaa");
    CHECK(text_of("(bus){2}", BP_GRAMMAR_REGEX) == "busbus");

    // This model has no quotes, digits or brackets.
    CHECK_THROWS_WITH(text_of(R"({"type": "object"})", BP_GRAMMAR_JSON_SCHEMA),
                      has_text("no token"));
    CHECK_THROWS_WITH(text_of(R"({"type": "text"})", BP_GRAMMAR_JSON_SCHEMA), has_text("#/type"));
    CHECK_THROWS_WITH(text_of("a", 4), has_text("newer library"));
    CHECK(text_of("c", BP_GRAMMAR_REGEX) == "c");
}

TEST_CASE_METHOD(Library, "the library keeps its own defaults, but samples no suppressed token") {
    const Ids greedy = generate(load().get(), prompt, {.max_tokens = 16}).tokens;
    Model model = chat_model();
    model.metadata.set("general.sampling.temp", 5.0f);
    write_gguf(model, path);
    CHECK(generate(load().get(), prompt, {.max_tokens = 16}).tokens == greedy);

    model.metadata.set("tokenizer.ggml.suppress_tokens", Ids{greedy[0]});
    write_gguf(model, path);
    const Ids others = generate(load().get(), prompt, {.max_tokens = 16}).tokens;
    CHECK(others.size() == 16);
    CHECK(std::ranges::count(others, greedy[0]) == 0);
}

TEST_CASE_METHOD(Library, "threads generate from one model at once, and bp_cancel stops them all") {
    constexpr int32_t thread_count = 4;
    const bool cancels = GENERATE(false, true);
    const auto model = load();
    std::vector<Ids> expected;
    for (int32_t first = 0; first < thread_count; ++first) {
        expected.push_back(generate(model.get(), {first, 9}, {.max_tokens = 50}).tokens);
    }

    // Each thread stays in its first callback until all have got that far, and the test lets go.
    std::latch all_started(thread_count);
    std::latch may_go_on(1);
    std::vector<std::future<Generated>> results;
    for (int32_t first = 0; first < thread_count; ++first) {
        results.push_back(std::async(std::launch::async, [&, first] {
            const auto pause = [&, is_first = true]() mutable {
                if (std::exchange(is_first, false)) {
                    all_started.count_down();
                    may_go_on.wait();
                }
                return true;
            };
            return generate(model.get(), {first, 9}, {.max_tokens = 50}, {pause});
        }));
    }
    all_started.wait();
    if (cancels) {
        bp_cancel(model.get());
    }
    may_go_on.count_down();
    for (size_t index = 0; index < results.size(); ++index) {
        const Generated result = results[index].get();
        CHECK(result.tokens == (cancels ? Ids{expected[index][0]} : expected[index]));
        CHECK(result.outcome.stop == (cancels ? BP_STOP_CANCELLED : BP_STOP_LENGTH));
    }
}

TEST_CASE_METHOD(Library, "the cache holds one context, unless cache_tokens asks for more") {
    const uint32_t context = GENERATE(0, 256);
    const auto cached_after_another_text = [&](uint32_t cache_tokens) {
        const auto model = load({.context = context, .cache_tokens = cache_tokens});
        REQUIRE(bp_model_describe(model.get())->context == 256);
        const Ids text(250, 3);
        generate(model.get(), text, {.max_tokens = 1});
        generate(model.get(), Ids(250, 4), {.max_tokens = 1});
        return generate(model.get(), text, {.max_tokens = 1}).outcome.cached_tokens;
    };
    CHECK(cached_after_another_text(0) == 0);
    CHECK(cached_after_another_text(1024) == 249);
}

TEST_CASE_METHOD(Library, "calls that each fill the context take turns in the default cache") {
    const auto model = load();
    const auto answer = [&](int32_t token) {
        return generate(model.get(), Ids(50, token), {.max_tokens = 200}).tokens;
    };
    std::vector<std::future<Ids>> answers(4);
    for (int32_t token = 0; std::future<Ids> & future : answers) {
        future = std::async(std::launch::async, answer, token++);
    }
    for (std::future<Ids> &future : answers) {
        CHECK(future.get().size() == 200);
    }
}

TEST_CASE_METHOD(Library, "two models run at once from two threads") {
    const Ids prompts[] = {prompt, {4, 4, 20}};
    const auto work = [&](const Ids &own, bool shares_runtime) {
        const auto own_runtime = open();
        const auto model = load({}, shares_runtime ? nullptr : own_runtime.get());
        return generate(model.get(), own, {}).tokens;
    };
    const Ids expected[] = {work(prompts[0], true), work(prompts[1], true)};
    CHECK(expected[0] != expected[1]);
    for (const bool shares_runtime : {true, false}) {
        auto first = std::async(std::launch::async, work, prompts[0], shares_runtime);
        auto second = std::async(std::launch::async, work, prompts[1], shares_runtime);
        CHECK(first.get() == expected[0]);
        CHECK(second.get() == expected[1]);
    }
}

TEST_CASE_METHOD(Library, "once a model's file is cut, every call names that file") {
    SKIP_ON_WINDOWS("nobody can write to a model that is open");
    const auto model = load();
    CHECK(generate(model.get(), prompt, {.max_tokens = 2}).tokens.size() == 2);
    std::filesystem::resize_file(path, 0);
    for (int attempt = 0; attempt < 3; ++attempt) {
        CHECK_THROWS_WITH(generate(model.get(), prompt, {.max_tokens = 2}),
                          has_text("chat.gguf: the file was overwritten or cut"));
    }
}

TEST_CASE_METHOD(Library, "wrong arguments get a status and a message") {
    const auto model = load();
    bp_model *result = model.get();
    CHECK(bp_model_load(runtime.get(), "/no/such.gguf", nullptr, &result, nullptr) == BP_FAILED);
    CHECK_FALSE(result);
    CHECK_THROWS_WITH(make(bp_model_free, bp_model_load, runtime.get(), nullptr, nullptr),
                      "the path is NULL");
    const bp_request tiny{.struct_size = 8};
    CHECK_THROWS_WITH(call(bp_generate, model.get(), &tiny, nullptr), has_text("sizeof"));
    CHECK_THROWS_WITH(load({.devices = "cuda7"}), has_text("cuda7"));
    CHECK_THROWS_WITH(open({"threads=many"}), has_text("many"));
    CHECK_THROWS_WITH(generate(nullptr, prompt, {}), "the model is NULL");
    CHECK_THROWS_WITH(generate(model.get(), {}, {}), has_text("empty"));
    CHECK_THROWS_WITH(generate(model.get(), {1, 30}, {}), has_text("30"));
    CHECK_THROWS_WITH(generate(model.get(), Ids(257, 1), {}), has_text("256"));
    CHECK_THROWS_WITH(
        generate(model.get(), prompt, {.temperature = std::numeric_limits<float>::quiet_NaN()}),
        has_text("finite"));
    CHECK_THROWS_WITH(generate(model.get(), prompt, {.flags = 6}), has_text("the flag 0x6"));
}

TEST_CASE_METHOD(Library, "a newer caller is served unless it needs what is new") {
    struct {
        bp_model_options known{};
        uint64_t added = 0;
    } options;
    const auto try_load = [&] {
        bp_model *model = nullptr;
        const bp_status status =
            bp_model_load(runtime.get(), path.c_str(), &options.known, &model, nullptr);
        bp_model_free(model);
        return status;
    };
    CHECK(try_load() == BP_FAILED);
    options.known.struct_size = sizeof options;
    CHECK(try_load() == BP_OK);
    options.added = 1;
    CHECK(try_load() == BP_UNSUPPORTED);
}

TEST_CASE_METHOD(Library, "the C example continues a text") {
    // The second is built against the header of version 1, whose structs are smaller.
    const char *program = GENERATE("examples/generate", "test/bin/generate-version-1");
    const RunResult result = run({build_path(program), path, "abc"});
    const auto expected = ask_host("run", {"-p", "abc", "-n", "32", "--temp", "0"});
    CHECK(result.status == 0);
    CHECK(result.out == expected.at("text").get<std::string>() + (is_windows ? "\r\n" : "\n"));
    CHECK_THAT(result.err, has_text("5 of 5 layers")); // from its log function
}

TEST_CASE("today's library has the name that released programs ask for") {
    SKIP_ON_WINDOWS("a DLL has no SONAME");
    CHECK_THAT(run_program({"readelf", "-d", build_path("test/bin/generate-version-1")}).out,
               has_text("[libbackplane.so.0]"));
}

TEST_CASE_METHOD(Library, "the Python example answers a question, and the library prints nothing") {
    SKIP_ON_WINDOWS("it needs the Python of the building machine");
    SKIP_UNLESS(!IS_SANITIZED, "Python cannot load a library that is built with sanitizers");
    const RunResult result = run({"python3", API_SOURCE_DIRECTORY "/examples/ask.py", path, "abc"});
    const auto expected = ask_host("run", {"-p", "u abc a ", "--temp", "0"});
    CHECK(result.err == "");
    CHECK(result.out == expected.at("text").get<std::string>() + "\n");
}

} // namespace
} // namespace backplane::test
