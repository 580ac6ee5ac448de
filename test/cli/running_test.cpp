// The commands that run a model: run, bench and perplexity.
#include <set>

#include "host_runs.hpp"
#include "seeded_heads.hpp"
#include "tiny_model.hpp"

using namespace backplane;
using namespace backplane::test;
using nlohmann::json;

namespace {

struct TinyFile {
    RunResult host(const std::string &command, const Words &flags) const {
        write_gguf(model, file);
        return run_host_with(plugins, joined({command, "-m", file, "-t", "1"}, flags));
    }

    // Later flags override these.
    RunResult run(const Words &flags = {}) const {
        return host("run", joined({"-p", "once upon", "-n", "24", "--temp", "0"}, flags));
    }

    json run_json(const Words &flags = {}) const {
        return output_of(run(joined(flags, {"--json"})));
    }

    // The run must use these devices, and give the text of the CPU.
    void check_runs_on(const Words &devices, const Words &flags) const {
        CAPTURE(flags);
        const json result = run_json(flags);
        CHECK(result["devices"] == devices);
        CHECK(result["text"] == run_json({"--device", "none"})["text"]);
    }

    Model model = tiny_model(128);
    Words plugins = {plugin_path("cpu-baseline")};
    TemporaryDirectory directory;
    std::string file = directory / "tiny.gguf";
};

void check_failure(const RunResult &result, int status, const std::string &message) {
    CHECK(result.status == status);
    CHECK(result.out.empty());
    const size_t start = result.err.find("error: ");
    REQUIRE(start != std::string::npos);
    const std::string last_line = result.err.substr(start);
    CHECK_THAT(last_line, has_text(message));
    CHECK(std::ranges::count(last_line, '\n') == 1);
}

} // namespace

TEST_CASE_METHOD(TinyFile, "what streams is the prompt and the text of the JSON") {
    const json result = run_json();
    CHECK(result["prompt_tokens"] == json{1, 18, 17, 6, 8, 3, 24, 19, 18, 17});
    CHECK(result["tokens"].size() == 24);
    CHECK(result["stop"] == "length");
    CHECK(result["timings"]["predicted_per_second"] > 0);
    CHECK(run().out == "once upon" + result["text"].get<std::string>() + "\n");
    CHECK(run({"-n", "0"}).out == "once upon\n");
}

TEST_CASE_METHOD(TinyFile, "a text that repeats is drafted, unless the setting is off") {
    const json drafting = run_json({"-n", "110"});
    const json plain = run_json({"-n", "110", "--set", "speculation.enabled=false"});
    CHECK(drafting["tokens"] == plain["tokens"]);
    CHECK(drafting["timings"]["draft_n"] > 0); // the first draft is tried whatever the clock says
    CHECK(plain["timings"]["draft_n"] == 0);
}

TEST_CASE_METHOD(TinyFile,
                 "a draft model drafts even with prompt lookup off, and changes no token") {
    const json drafting = run_json({"-md", file, "--set", "speculation.enabled=false"});
    CHECK(drafting["tokens"] == run_json()["tokens"]);
    CHECK(drafting["timings"]["draft_n_accepted"] > 0); // its first steps count as free
    CHECK_THAT(run({"-md", file, "--profile"}).err, has_text("leave out -md"));
}

TEST_CASE_METHOD(TinyFile, "a draft head can be named like a draft model") {
    write_head_case("eagle3 for qwen2", directory.path());
    const Words plain = {
        "run", "-m",    directory / "model", "-p", "once upon", "-n", "24", "--temp", "0", "-t",
        "1",   "--json"};
    const RunResult drafting =
        run_host_with(plugins, joined(plain, {"-md", directory / "head.gguf"}));
    CHECK_THAT(drafting.err, has_text("with a draft head"));
    CHECK(output_of(drafting)["tokens"] == output_of(run_host_with(plugins, plain))["tokens"]);
}

TEST_CASE_METHOD(TinyFile, "a seed gives the same text again, and another seed another") {
    const auto text = [&](const char *seed) {
        return run_json({"--temp", "1", "-s", seed})["text"];
    };
    CHECK(text("1") == text("1"));
    CHECK(text("1") != text("2"));
}

TEST_CASE_METHOD(TinyFile, "a strong penalty keeps greedy text from repeating a token") {
    const auto repeats_a_token = [&](const Words &flags) {
        const json tokens = run_json(joined(flags, {"-p", "", "-n", "8"}))["tokens"];
        return std::set<int>(tokens.begin(), tokens.end()).size() < tokens.size();
    };
    CHECK(repeats_a_token({}));
    CHECK_FALSE(repeats_a_token({"--repeat-penalty", "1000"}));
}

TEST_CASE_METHOD(TinyFile, "the ending token stops the text, unless it is ignored") {
    const std::vector<uint32_t> endless = run_json()["tokens"];
    const uint32_t ending = endless.back();
    model.metadata.set("tokenizer.ggml.eos_token_id", ending);

    const json stopped = run_json();
    CHECK(stopped["stop"] == "end");
    CHECK(stopped["tokens"] == std::vector(endless.begin(), std::ranges::find(endless, ending)));

    const std::vector<uint32_t> ignoring = run_json({"--ignore-eos"})["tokens"];
    CHECK(ignoring.size() == 24);
    CHECK(std::ranges::count(ignoring, ending) == 0);
}

TEST_CASE_METHOD(TinyFile, "a stop string ends the text, and the prompt is not searched") {
    const std::string whole = run_json()["text"];
    const std::string stop = whole.substr(3, 2);
    const std::string before = whole.substr(0, whole.find(stop));
    CHECK(run({"-r", "once upon", "--reverse-prompt", stop}).out == "once upon" + before + "\n");
    const json result = run_json({"--stop", stop});
    CHECK(result["text"] == before);
    CHECK(result["stop"] == "string");
}

TEST_CASE_METHOD(TinyFile, "a model's recommended sampling is the default, under the flags") {
    const auto tokens = [&](const Words &flags) {
        const Words fixed = {"-p", "once", "-n", "24", "-s", "1", "--json"};
        return output_of(host("run", joined(fixed, flags)))["tokens"];
    };
    const json usual = tokens({});
    const json hot = tokens({"--temp", "3", "--top-k", "5"});
    REQUIRE(hot != usual);
    model.metadata.set("general.sampling.temp", 3.0f);
    model.metadata.set("general.sampling.top_k", 5U);
    CHECK(tokens({}) == hot);
    CHECK(tokens({"--temp", "0.8", "--top-k", "40"}) == usual);
}

TEST_CASE_METHOD(TinyFile, "a suppressed token is never generated") {
    const int32_t favourite = run_json()["tokens"][0];
    model.metadata.set("tokenizer.ggml.suppress_tokens", std::vector{favourite});
    const std::vector<int32_t> tokens = run_json()["tokens"];
    CHECK(tokens.size() == 24);
    CHECK(std::ranges::count(tokens, favourite) == 0);
}

TEST_CASE_METHOD(TinyFile, "a full context stops the text with a warning") {
    const size_t context = GENERATE(10, 11, 70);
    const RunResult result = run({"-c", std::to_string(context), "-n", "-1", "--json"});
    CHECK(output_of(result)["stop"] == "context");
    CHECK(output_of(result)["tokens"].size() == context - 10 + 1); // the last needs no room
    CHECK_THAT(result.err, has_text("warning: stopped, since the context"));
}

TEST_CASE_METHOD(TinyFile, "a request that cannot be met gives one message and its status") {
    check_failure(run({"-c", "9"}), 1, "the prompt has 10 tokens, but the context holds 9");
    check_failure(run({"--device", "toaster0"}), 1, "toaster0: there is no such device");
    check_failure(run({"--device", "gpu"}), 1, "no plugin offers a GPU");
    check_failure(run({"--tmep", "0"}), 2, "did you mean --temp?");
    check_failure(run({"-ngl", "some"}), 2, "some");
    check_failure(host("run", {}), 2, "no text was given");
    check_failure(host("bench", {"-p", "0", "-n", "0"}), 2, "nothing to measure");
    check_failure(host("perplexity", {"-p", "short"}), 1, "6 tokens, fewer than one context");
}

TEST_CASE_METHOD(TinyFile, "a model that cannot run gives one message that names the file") {
    std::string message;
    SECTION("only a vocabulary") {
        model.tensors.clear();
        message = "it holds only a vocabulary";
    }
    SECTION("a missing tensor") {
        std::erase_if(model.tensors,
                      [](const Tensor &t) { return t.name == "blk.2.ffn_up.weight"; });
        message = "it lacks the tensor blk.2.ffn_up.weight";
    }
    SECTION("an unknown architecture") {
        model.metadata.set("general.architecture", "abacus");
        message = "its architecture is 'abacus'";
    }
    check_failure(run(), 1, file + ": " + message);
}

TEST_CASE_METHOD(TinyFile, "the example plugin runs its matmuls under any file name") {
    plugins.push_back(directory / native_name("renamed.so"));
    std::filesystem::copy_file(build_path("examples/example.so"), plugins.back());
    CHECK_THAT(run_host_with(plugins, {"--list-devices"}).out, has_text("example0"));

    const Words named = {"--device", "example"};
    check_runs_on({"example0", "cpu0"}, named);
    check_runs_on({"example0", "cpu0"}, joined(named, {"-ngl", "all", "-b", "3"}));
    check_runs_on({"example0", "cpu0"},
                  joined(named, {"-ngl", "2", "--repeat-last-n", "0", "--repeat-penalty", "2"}));
    check_runs_on({"cpu0"}, joined(named, {"-ngl", "0"}));
}

TEST_CASE_METHOD(TinyFile, "by default a plugin gets no nodes that would slow a model down") {
    plugins.push_back(build_path("examples/example.so"));
    check_runs_on({"cpu0"}, {});
    CHECK_THAT(run({"--verbose"}).err,
               has_text("nothing on example0") && has_text("example0 gets no nodes") &&
                   has_text("example0 declines add (8 nodes), attention (4 nodes)") &&
                   has_text("splits between devices: 0"));
}

TEST_CASE("a trained model keeps its text beside the example plugin") {
    SKIP_WITHOUT_TEST_DATA();
    const Stories stories;
    const json result =
        output_of(run_host_with(joined(cpu_plugins, {build_path("examples/example.so")}),
                                joined(stories.command(), {"--device", "example"})));
    CHECK(result["devices"] == Words{"example0", "cpu0"});
    CHECK(result["text"] == stories.expected["expected_text"]);
}

TEST_CASE_METHOD(TinyFile, "the CPU takes what a plugin refuses to compile, with one warning") {
    plugins.push_back(build_path("test/lib/mock-plugin.so"));
    const Words refusing = {"--set", "devices.use_all=true", "--set",
                            "mock-plugin.fault=refuses-to-compile"};
    check_runs_on({"cpu0"}, refusing);

    const std::string messages = run(refusing).err;
    CHECK_THAT(messages, has_text("this graph is too odd; cpu0 takes that part"));
    CHECK(messages.rfind("warning: ") == messages.find("warning: "));

    check_failure(run({"--device", "mock-plugin", "--set", "mock-plugin.fault=fails-steps"}), 1,
                  "fell off the bus");
}

TEST_CASE_METHOD(TinyFile, "a model split over devices gives the text of one") {
    plugins.push_back(build_path("test/lib/mock-gpu.so"));
    check_runs_on({"mock0", "mock1"}, {});
    check_runs_on({"mock0", "mock1"}, {"-ts", "1,4"});
    check_runs_on({"mock1"}, {"-ts", "0,1"});
    check_runs_on({"mock0", "mock1", "cpu0"}, {"-ngl", "2"});
    check_runs_on({"mock1"}, {"--device", "MOCK1"});
    CHECK_THAT(run({"-ts", "1,4"}).err,
               has_text("1 of 5 layers on mock0") && has_text("4 of 5 layers on mock1"));
    check_failure(run({"-ts", "0,0,1"}), 2, "-ts or -mg gives no share");
}

TEST_CASE_METHOD(TinyFile, "layers that do not fit go to the CPU, or are an error if asked for") {
    model = tiny_model(65536); // 8 MiB of cache for each layer
    plugins.push_back(build_path("test/lib/mock-gpu.so"));
    const Words small_gpu = {"--device", "mock0", "--set", "mock-gpu.mebibytes=20",
                             "-c",       "65536", "-b",    "8"};
    check_runs_on({"mock0", "cpu0"}, small_gpu);
    check_failure(run(joined(small_gpu, {"-ngl", "all"})), 1,
                  "mock0 would need 32 MiB for weights, scratch and a context of 65536 tokens, and "
                  "has 19 MiB");
}

TEST_CASE_METHOD(TinyFile, "bench gives a row for each test") {
    plugins.push_back(build_path("test/lib/mock-gpu.so"));
    const char *device = GENERATE("cpu0", "mock0");
    const json rows = output_of(host("bench", {"--device", device, "-p", "8", "-n", "4", "-d",
                                               "0,70", "-np", "1,3", "-r", "2", "--json"}));
    json tests;
    for (const json &row : rows) {
        tests.push_back({row["n_prompt"], row["n_gen"], row["n_depth"], row["n_seq"]});
        CHECK(row["avg_ts"].get<double>() > 0);
        CHECK(row["stddev_ts"].get<double>() >= 0);
    }
    CHECK(tests == json{{8, 0, 0, 1},
                        {0, 4, 0, 1},
                        {8, 0, 70, 1},
                        {0, 4, 70, 1},
                        {8, 0, 0, 3},
                        {0, 4, 0, 3},
                        {8, 0, 70, 3},
                        {0, 4, 70, 3}});
}

TEST_CASE_METHOD(TinyFile, "a model that guesses has the perplexity of its vocabulary's size") {
    model.tensors.back().read = [](uint64_t, std::span<std::byte> to) {
        std::ranges::fill(to, std::byte{0});
    };
    const json result =
        output_of(host("perplexity", {"-p", std::string(50, 'a'), "-c", "16", "--json"}));
    CHECK_THAT(result["perplexity"].get<double>(), WithinRel(30.0, 1e-4));
    CHECK(result["chunks"] == 3);
    CHECK(result["tokens"] == 3 * 7);
}

TEST_CASE("perplexity is llama.cpp's") {
    SKIP_WITHOUT_TEST_DATA();
    const std::string story =
        "Tom had a red ball and a small dog named Max. One day they went to the park to play. The "
        "ball rolled under a big tree, and Max ran after it. A little bird saw the dog and flew "
        "away. Tom laughed and threw the ball again. When the sun went down, they walked home, and "
        "Mom gave them both something good to eat.";
    const auto perplexity = [&](const Words &flags) {
        const Words command = {"perplexity", "-m",    data_path(Stories::name), "-p", story, "-c",
                               "32",         "--json"};
        return output_of(run_host_with(cpu_plugins, joined(command, flags)))["perplexity"]
            .get<double>();
    };
    // From llama-perplexity -c 32 -b 32 -fa off -ctk f32 -ctv f32.
    CHECK_THAT(perplexity({}), WithinRel(5.5854, 0.001));
    CHECK_THAT(perplexity({"-b", "3"}), WithinRel(5.5854, 0.001));
    CHECK_THAT(perplexity({"--chunks", "1"}), WithinRel(3.0498, 0.001));
}
