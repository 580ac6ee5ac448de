// The program as a user meets it, in the commands that need no model.
#include "host_runs.hpp"

using namespace backplane::test;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

const Path example = build_path("examples/example.so");
const Path mock = build_path("test/lib/mock-plugin.so");

} // namespace

TEST_CASE("the version and help go to standard output") {
    CHECK_THAT(run_host({"--version"}).out, has_text("plugin ABI 1."));
    CHECK_THAT(run_host({"--help"}).out, has_text("check-plugin"));

    const RunResult help = run_host({"check-plugin", "--help"});
    CHECK(help.status == 0);
    CHECK_THAT(help.out, has_text("host check-plugin FILE") && has_text("--filter TEXT"));
}

TEST_CASE("wrong usage gives one line and status 2") {
    const std::pair<std::vector<std::string>, const char *> mistakes[] = {
        {{"--list-devices", "--jsno"}, "did you mean --json?"},
        {{"check-plugn"}, "did you mean check-plugin?"},
        {{"check-plugin"}, "FILE is required"},
        {{"check-plugin", example, "--filter", "nothing has this name"}, "no case"},
        {{"--list-devices", "--set", "threads=all"}, "threads is 'all'"},
        {{"bench", "-m", "any", "-ctk", "q3"}, "f16 or q8_0"},
    };
    for (const auto &[arguments, message] : mistakes) {
        const RunResult result = run_host(arguments);
        CHECK(result.status == 2);
        CHECK_THAT(result.err, has_text(message));
        CHECK(std::ranges::count(result.err, '\n') == 1);
    }
    CHECK(run_host({}).status == 2);
}

TEST_CASE("a result that cannot be written is a failure") {
    SKIP_ON_WINDOWS("it needs /dev/full");
    const RunResult result =
        run_host({"--version"}, {.launcher = {"sh", "-c", "exec \"$@\" >/dev/full", "sh"}});
    CHECK(result.status == 1);
    CHECK_THAT(result.err, has_text("cannot write"));
}

TEST_CASE("the listing has devices and verdicts, under any file name") {
    const TemporaryDirectory directory;
    fs::copy_file(example, directory / (is_windows ? "any \uFFFD name.dll" : "any \xff name.so"));
    write_file(directory / native_name("empty.so"), "");

    const json listing =
        output_of(run_host({"--json", "--plugin-dir", directory.path(), "--list-devices"}));
    REQUIRE(listing["devices"].size() == 1);
    const json &device = listing["devices"][0];
    CHECK(device["id"] == "example0");
    CHECK(device["plugin"] == "example");
    CHECK(device["kind"] == "accelerator");
    CHECK(device["default"] == true);
    CHECK(device["same_as"].is_null());
    CHECK(listing["plugins"][0]["status"] == "active");
    CHECK(listing["plugins"][0]["path"] ==
          (directory / native_name("any \uFFFD name.so")).string());
    CHECK(listing["plugins"][1]["status"] == "invalid");

    const RunResult text = run_host({"--list-devices"},
                                    {.environment = {{"BACKPLANE_PLUGIN_PATH", directory.path()}}});
    CHECK(text.status == 0);
    CHECK_THAT(text.out, has_text("example0") && has_text(native_name("empty.so")) &&
                             has_text("or remove it"));
}

TEST_CASE("plugins are found beside a moved program, and never in the working directory") {
    SKIP_ON_WINDOWS("it needs a symbolic link");
    const TemporaryDirectory prefix;
    fs::create_directories(prefix / "bin");
    fs::create_directories(prefix / "lib/backplane/plugins");
    fs::create_directories(prefix / "elsewhere/deep");
    fs::copy(build_path("bin/host"), prefix / "bin");
    fs::copy(example, prefix / "lib/backplane/plugins");
    fs::copy(mock, prefix / "elsewhere/deep");
    fs::create_symlink(prefix / "bin/host", prefix / "elsewhere/deep/backplane");

    const RunResult result = run_program({prefix / "elsewhere/deep/backplane", "--list-devices"},
                                         {.environment = {{"BACKPLANE_PLUGIN_PATH", ":"}},
                                          .working_directory = prefix / "elsewhere/deep"});
    CHECK_THAT(result.out, has_text("example0") && !has_text("mock"));
}

TEST_CASE("a plugin reads its settings from the environment, and is shut down") {
    const RunResult result =
        run_host_with({}, {"--list-devices", "--verbose", "--plugin", mock.filename()},
                      {.environment = {{"BACKPLANE_MOCK_PLUGIN_FAMILY", "Toaster"}},
                       .working_directory = mock.parent_path()});
    CHECK_THAT(result.out, has_text("toaster0") && has_text("Looked for plugins in"));
    CHECK_THAT(result.err, has_text("mock-plugin: shut down"));
}

TEST_CASE("the example plugin passes what it supports") {
    const json report = output_of(run_host({"check-plugin", example, "--json"}));
    CHECK(report["passed"] > 10);
    CHECK(report["failed"] == 0);
    CHECK(report["cases"].size() ==
          report["passed"].get<size_t>() + report["unsupported"].get<size_t>());
}

TEST_CASE("check-plugin fails with a plugin that is wrong or gives no device") {
    const RunResult wrong = run_host({"check-plugin", mock, "--filter", "f32 172 x 37", "--json",
                                      "--set", "mock-plugin.fault=one-percent-off"});
    CHECK(wrong.status == 1);
    CHECK(json::parse(wrong.out)["failed"] == 1);

    const RunResult absent = run_host({"check-plugin", mock, "--set", "mock-plugin.devices=0"});
    CHECK(absent.status == 1);
    CHECK_THAT(absent.err, has_text("the mock has no driver; install one"));
}

TEST_CASE("check-plugin prints a table by operation and type, and fails if nothing passed") {
    const RunResult table = run_host({"check-plugin", example, "--filter", "with bias"});
    CHECK(table.status == 0);
    CHECK_THAT(table.out, has_text("matmul                         1       -            -") &&
                              has_text("  f32\n") && has_text("q4_0 q4_1") &&
                              !has_text("with bias"));
    CHECK_THAT(run_host({"check-plugin", example, "--filter", "with bias", "-v"}).out,
               has_text("passed       matmul f32 with bias"));

    const RunResult idle = run_host(
        {"check-plugin", mock, "--filter", "ex", "--set", "mock-plugin.fault=declines-all"});
    CHECK(idle.status == 1);
    CHECK_THAT(idle.out, !has_text("0 passed") && has_text("0 failed"));
    CHECK_THAT(idle.err, has_text("declines every node"));
}

TEST_CASE("check-plugin finds memory that steps keep") {
    const RunResult result =
        run_host({"check-plugin", mock, "--case", "lifetime steps keep no memory", "--set",
                  "mock-plugin.fault=leaks-in-steps"});
    SKIP_UNLESS(result.err.find("no case has") == std::string::npos,
                "the heap is measured only with glibc's own allocator");
    CHECK(result.status == 1);
    CHECK_THAT(result.out, has_text("KiB or more after each 100 steps"));
}

TEST_CASE("check-plugin times operations beside the CPU") {
    const json report =
        output_of(run_host_with(cpu_plugins, {"check-plugin", plugin_path("cpu-baseline"),
                                              "--bench", "--case", "rms_norm", "--json"}));
    const json &times = report["devices"].at(0)["times"];
    REQUIRE(times.size() == 3);
    CHECK(times[2]["tokens"] == 512);
    CHECK(times[2]["bytes"] == (2 * 512 + 1) * 4096 * sizeof(float));
    CHECK(times[2]["seconds"] > 0);
    CHECK(times[2]["cpu_seconds"] > 0);

    const RunResult declined = run_host({"check-plugin", example, "--bench", "--filter", "rope"});
    CHECK(declined.status == 1);
    CHECK_THAT(declined.err, has_text("nothing to time"));
}

TEST_CASE("check-plugin finds broken rules, and gives a command that repeats each failure") {
    const auto [fault, name, reason] = GENERATE(table<std::string, std::string, std::string>({
        {"cut-table", "lifetime registration", "too few"},
        {"aborts", "lifetime registration", "(an abort)"},
        {"overstates-table", "abi table sizes", "bp_plugin.struct_size"},
        {"ignores-flags", "abi unknown operations, flags and types", "a flag"},
        {"ignores-strides", "abi longer structs of a later host", bad_address},
        {"crashes-in-shutdown", "lifetime shutdown and exit", bad_address},
        {"hides-errors", "error a weight cannot be read", "does not pass on"},
        {"estimates-nothing", "estimate counts each weight and cache once", "grows by 0 MiB"},
        {"noisy", "lifetime silence", "noise"},
    }));
    const RunResult result =
        run_host({"check-plugin", mock, "--json", "--filter", name.substr(0, name.find(' ')),
                  "--set", "mock-plugin.fault=" + fault, "--set", "mock-plugin.name=it's odd"});
    CHECK(result.status == 1);
    const json cases = json::parse(result.out)["cases"];
    const auto found = std::find_if(cases.begin(), cases.end(), [wanted = name](const json &one) {
        return one["name"] == wanted;
    });
    REQUIRE(found != cases.end());
    CHECK(found->at("status") == "failed");
    CHECK_THAT(found->at("reason"), has_text(reason));

    const RunResult again = run_command_line(found->at("command"));
    CHECK(again.status == 1);
    CHECK_THAT(again.out, has_text(reason) && has_text("0 passed, 1 failed"));
}

TEST_CASE("only the helpers load the libraries of networks") {
    SKIP_ON_WINDOWS("it reads ELF files");
    const std::string needed = run_program({"readelf", "--dynamic", build_path("bin/host")}).out;
    CHECK_THAT(needed, has_text("libc.so") && !has_text("curl") && !has_text("libz.") &&
                           !has_text("libmpi"));
}

TEST_CASE("check-plugin goes on after a crash, and stops after a hang") {
    const Words command = {"check-plugin", mock, "--json", "--filter", "matmul f32 in", "--set"};
    const json whole = output_of(run_host(joined(command, {"mock-plugin.fault=noisy"})));
    const json crashed =
        json::parse(run_host(joined(command, {"mock-plugin.fault=crashes-in-steps"})).out);
    CHECK(crashed["failed"] == whole["passed"]);
    CHECK(crashed["failed"] > 1);
    CHECK(crashed["cases"].size() == whole["cases"].size());

    const json hung = json::parse(
        run_host(joined(command, {"mock-plugin.fault=hangs-in-steps", "--set",
                                  is_windows ? "plugins.timeout=1" : "plugins.timeout=0.2"}))
            .out);
    CHECK(hung["failed"] == 1);
    CHECK_THAT(hung["cases"].back()["reason"], has_text("no answer"));
}

TEST_CASE("check-plugin names what a plugin should not export") {
    const RunResult result =
        run_host({"check-plugin", build_path("test/lib/mock-twin.so"), "--case", "abi exports"});
    CHECK(result.status == 1);
    CHECK_THAT(result.out, has_text("exports 2 more than its entry point"));
}
