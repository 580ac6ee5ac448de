// --profile on the CPU.
#include "host_runs.hpp"
#include "tiny_model.hpp"

using namespace backplane::test;
using nlohmann::json;

namespace {

struct Profiled {
    Profiled() { write_gguf(tiny_model(), model); }

    // A prompt of 5 tokens, and two steps of generation.
    RunResult run(const Words &flags, const Words &plugins = cpu_plugins) const {
        return run_host_with(
            plugins,
            joined({"run", "-m", model, "-p", "once", "-n", "3", "--temp", "0", "-t", "2"}, flags));
    }

    TemporaryDirectory directory;
    Path model = directory / "model.gguf";
    Path trace = directory / "trace.json";
};

} // namespace

TEST_CASE_METHOD(Profiled, "a profile counts every phase, and leaves the text as it is") {
    const RunResult plain = run({});
    const RunResult result = run({"--profile=" + trace.string()});
    REQUIRE(result.status == 0);
    CHECK(result.out == plain.out);
    CHECK_THAT(plain.err, !has_text("phase"));
    CHECK_THAT(result.err, has_text("Prompt: steps 1, tokens 5") &&
                               has_text("Generation: steps 2, tokens 2") &&
                               has_text("norm + gated matmul 192x64") && has_text("Amdahl") &&
                               has_text(" GB/s, ") && !has_text("not measured"));

    const json events = json::parse(read_file(trace)).at("traceEvents");
    std::map<std::string, std::vector<json>> counts;
    double end = 0;
    for (const json &event : events) {
        if (event["ph"] == "X") {
            counts[event["name"]].push_back(event["args"]);
            CHECK(event["ts"].get<double>() >= end);
            end = event["ts"].get<double>() + event["dur"].get<double>();
        }
    }
    CHECK(end > 0);

    const std::vector<json> &down = counts["matmul 64x96 + add"];
    REQUIRE(down.size() == 3 * 4);
    CHECK(down.front()["operations"] == 5 * 2 * 64 * 96);
    CHECK(down.back()["operations"] == 2 * 64 * 96);
    CHECK(down.back()["bytes"] == 4 * (64 * 96 + 96 + 64 + 64));

    const std::vector<json> &attention = counts["rope + attention"];
    REQUIRE(attention.size() == 3 * 4);
    CHECK(attention.front()["operations"] == 4 * 64 * (1 + 2 + 3 + 4 + 5));
    CHECK(attention.back()["bytes"] == 7 * 128 + 4 * (64 + 32 + 32 + 64));
}

TEST_CASE_METHOD(Profiled, "a bench can be profiled, and the flag alone takes no value") {
    const RunResult result = run_host_with(cpu_plugins, {"bench", "--profile", "-m", model, "-p",
                                                         "0", "-n", "4", "-r", "1", "--json"});
    CHECK(output_of(result).size() == 1);
    CHECK_THAT(result.err, has_text("Generation: steps 6") && !has_text("Prompt:"));
}

TEST_CASE_METHOD(Profiled, "a plugin without the extension is timed as a whole") {
    const RunResult result = run({"--profile", "--device", "example"},
                                 joined(cpu_plugins, {build_path("examples/example.so")}));
    CHECK(result.status == 0);
    CHECK_THAT(result.err, has_text("all its nodes") && has_text("not measured"));
}

TEST_CASE_METHOD(Profiled, "a trace is whole or absent") {
    const RunResult refused = run({"--profile=" + (directory / "no/such/folder.json").string()});
    CHECK(refused.status == 1);
    CHECK(refused.out.empty());
    CHECK_THAT(refused.err, has_text("folder.json"));

    CHECK(run({"--profile=" + trace.string(), "-c", "2"}).status == 1);
    CHECK(std::ranges::distance(std::filesystem::directory_iterator(directory.path())) == 1);
}
