// A model on the mock's cards: where its layers go, and what becomes of a driver's errors.
#include "device_memory.hpp"
#include "mock_machine.hpp"
#include "registry.hpp"
#include "session.hpp"

using namespace backplane::test;
using nlohmann::json;

TEST_CASE_METHOD(MockMachine, "a run names its card, replays its steps and leaves nothing behind") {
    const RunResult result = run({"--set", "speculation.enabled=false"});
    CHECK(result.status == 0);
    CHECK(result.out == "onceaaaaaaaa\n");
    CHECK_THAT(result.err, has_text("5 of 5 layers on cuda0 (cuda, Mock A); context 256"));
    CHECK_THAT(read_file(log), has_text("graph launches: 8\n") && has_text("leftovers: 0"));
}

TEST_CASE_METHOD(MockMachine, "a card gets drafts, unless they must be exact") {
    const auto drafted = [&](const Words &flags) {
        return output_of(run(joined(flags, {"--json", "-n", "40"})))["timings"]["draft_n"];
    };
    CHECK(drafted({}) > 0);
    CHECK(drafted({"--set", "speculation.exact=true"}) == 0);
}

TEST_CASE_METHOD(MockMachine, "layers are shared between cards and the CPU as asked") {
    mock("CARDS", "2");
    CHECK(devices_used() == json{"cuda0", "cuda1"});
    CHECK(devices_used({"--device", "CUDA1"}) == json{"cuda1"});
    CHECK(devices_used({"-ngl", "0"}) == json{"cpu0"});

    const RunResult result = run({"-ngl", "4", "-ts", "3,1"});
    CHECK(result.status == 0);
    CHECK_THAT(result.err, has_text("3 of 5 layers on cuda0") &&
                               has_text("1 of 5 layers on cuda1") &&
                               has_text("1 of 5 layers on cpu0"));
    CHECK_THAT(read_file(log), has_text("leftovers: 0"));
}

// At this context, a layer's cache takes 128 MiB of the card.
TEST_CASE_METHOD(MockMachine, "a small card gets what fits") {
    const std::string context = "524288";
    mock("MEMORY", "420");

    SECTION("the other layers go to the CPU") {
        const RunResult result = run({"-c", context});
        CHECK(result.status == 0);
        CHECK_THAT(result.err,
                   has_text("3 of 5 layers on cuda0") && has_text("2 of 5 layers on cpu0"));
    }
    SECTION("a context that was not asked for shrinks first") {
        const RunResult result = run({"-c", "0"});
        CHECK(result.status == 0);
        CHECK_THAT(result.err, has_text("5 of 5 layers on cuda0") && !has_text("context 1048576"));
    }
    SECTION("too much is refused, with what is needed and what is free, before anything loads") {
        mock("FAIL", "cuMemAlloc=1");
        const RunResult result = run({"-c", context, "-ngl", "all"});
        CHECK(result.status == 1);
        CHECK_THAT(result.err, has_text("has 399 MiB to give"));
        CHECK(std::stoi(result.err.substr(result.err.find("need ") + 5)) > 4 * 128);
    }
}

TEST_CASE_METHOD(MockMachine, "a driver's error while loading is a failure with a message") {
    const auto [failure, message] = GENERATE(table<std::string, std::string>({
        {"cuMemAlloc=2", "not enough memory"},
        {"cuMemHostAlloc=2", "cannot pin host memory"},
        {"cuModuleLoadData=200", "cannot load the kernels"},
    }));
    mock("FAIL", failure);
    mock("FAIL_AFTER", "1");
    const RunResult result = run();
    CHECK(result.status == 1);
    CHECK(result.out.empty());
    CHECK_THAT(result.err, has_text("error: cuda0 (cuda) cannot") && has_text(message));
    CHECK_THAT(read_file(log), has_text("leftovers: 0"));
}

TEST_CASE_METHOD(MockMachine, "a driver's error in the middle of a run ends it, and its text") {
    const auto [failure, message] = GENERATE(table<std::string, std::string>({
        {"cuGraphLaunch=719", "a kernel failed on the card (CUDA error 719)"},
        {"cuMemcpyDtoHAsync=700", "a kernel used a bad address (CUDA error 700)"},
        {"cuEventSynchronize=702", "cannot finish a step: a kernel ran into"},
    }));
    mock("FAIL", failure);
    mock("FAIL_AFTER", "100"); // more calls than loading makes
    const RunResult result = run({"-n", "200", "--set", "speculation.enabled=false"});
    CHECK(result.status == 1);
    CHECK_THAT(result.err, has_text("error: cuda0 (cuda) cannot") && has_text(message));

    // The prompt, and no more tokens than there were good steps.
    CHECK(result.out.starts_with("oncea"));
    CHECK(result.out.size() <= 4 + 100);
    CHECK(run({"-n", "200", "--json", "--set", "speculation.enabled=false"}).out.empty());
}

TEST_CASE_METHOD(MockMachine, "a profile times the card's phases and transfers, without replay") {
    const std::filesystem::path trace = directory / "trace.json";
    const RunResult result = run({"--profile=" + trace.string()});
    CHECK(result.out == "onceaaaaaaaa\n");
    CHECK_THAT(result.err, has_text("Generation: steps 7") && has_text("nothing left to move") &&
                               !has_text("cuda0    not measured"));
    CHECK_THAT(read_file(log), has_text("graph launches: 0\n") && has_text("leftovers: 0"));

    const json events = json::parse(read_file(trace)).at("traceEvents");
    std::map<std::string, std::vector<json>> by_name;
    for (const json &event : events) {
        by_name[event["name"]].push_back(event);
    }
    CHECK(by_name["rope + attention"].size() == 8 * 4);
    CHECK(by_name["copy to the card"].size() == 8);
    REQUIRE(by_name["copy from the card"].size() == 8);
    CHECK(by_name["copy from the card"].back()["cat"] == "transfer");
    CHECK(by_name["copy from the card"].back()["args"]["bytes"] == 4 * sizeof(float));
}

TEST_CASE_METHOD(MockMachine, "a profile of a split model says what the card could gain") {
    const RunResult result = run({"--profile", "-ngl", "2", "-b", "2", "--set", "stream_from=2"});
    CHECK(result.status == 0);
    CHECK_THAT(result.err, has_text("cuda0    all phases") && has_text("cpu0     all phases") &&
                               has_text("x at the limits of cuda0"));
}

TEST_CASE_METHOD(MockMachine, "a default context is halved where the card refuses its memory") {
    mock("FAIL", "cuMemAlloc=2");
    mock("FAIL_AFTER", "1");
    mock("FAIL_TIMES", "2");
    const RunResult result = run({"-c", "0"});
    CHECK(result.out == "onceaaaaaaaa\n");
    CHECK_THAT(result.err, has_text("5 of 5 layers on cuda0 (cuda, Mock A); context 262144"));
    CHECK_THAT(read_file(log), has_text("leftovers: 0"));
    CHECK(run({"-c", "1048576"}).status == 1);
}

TEST_CASE_METHOD(MockMachine, "a card tells the memory that is free now") {
    backplane::Settings settings;
    settings.assign("cuda.driver=" + mock_driver.string());
    settings.assign("plugins.verify=false");
    const backplane::Registry registry(settings,
                                       {.files = {plugin_path("cuda")}, .scan_directories = false});
    const backplane::Device &card = registry.devices().at(0);
    const backplane::Session session(card);
    const uint64_t before = free_memory(card).now;
    {
        // A key and a value of 64 halves at 64 positions make a page of 16 KiB.
        const backplane::Cache cache(session, {.kind = BP_CACHE_ATTENTION,
                                               .type = BP_TYPE_F16,
                                               .head_count = 1,
                                               .head_size = 64,
                                               .page_count = 1024});
        CHECK(before - free_memory(card).now == 16 << 20);
    }
    CHECK(free_memory(card).now == before);
}
