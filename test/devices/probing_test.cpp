// Plugins at their worst, as a user of the program meets them.
#include "probed_machine.hpp"

using namespace backplane;
using namespace backplane::test;
using nlohmann::json;
namespace fs = std::filesystem;

TEST_CASE_METHOD(Machine, "what a plugin prints while it computes stays out of the results") {
    add_faulty("noisy");
    const RunResult result = run();
    CHECK(output_of(result)["devices"] == json{"noisy0", "cpu0"});
    CHECK_THAT(result.err, has_text("noise through the C") && has_text("noise from a system call"));
    CHECK_THAT(host({"--list-devices"}).out, has_text("noisy0") && !has_text("noise "));
}

TEST_CASE_METHOD(Machine, "a device that fails the known answer is refused by name at first use") {
    const auto [fault, status, reason] = GENERATE(table<std::string, std::string, std::string>({
        {"one-percent-off", "invalid", "is wrong: the error is 0.01"},
        {"gives-nan", "invalid", "is wrong"},
        {"crashes-in-steps", "crashed", "while it computed a known answer"},
    }));
    const json expected_tokens = output_of(run())["tokens"];
    add_faulty(fault);

    const RunResult result = run();
    CHECK(output_of(result)["tokens"] == expected_tokens);
    CHECK(output_of(result)["devices"] == json{"cpu0"});
    CHECK_THAT(result.err, has_text("(" + fault + ") is refused") && has_text(reason));

    const RunResult named = run({"--device", fault});
    CHECK(named.status == 1);
    CHECK_THAT(named.err, has_text("error: --device: ") && has_text(reason));

    CHECK(verdicts()[fault]["status"] == "active");
    check_verdict(verdicts({"--verbose"})[fault], status, reason);
}

TEST_CASE_METHOD(Machine, "without a probe, plugins load directly and --verbose says so") {
    add_faulty("throws");
    SECTION("the helper is deleted") {
        fs::create_directories(scratch / "bin");
        fs::copy(program, scratch / "bin");
        program = scratch / native_name("bin/host");
    }
    SECTION("the setting is off") {
        set("plugins.probe", "false");
    }
    const RunResult result = run({"--verbose"});
    CHECK(output_of(result)["tokens"].size() == 8);
    CHECK_THAT(result.err,
               has_text(native_name("cpu-baseline.so is loaded directly, with no probe")) &&
                   has_text("no such register"));
}

namespace {

// All its runs have one cache, and the same environment.
struct RememberingMachine : Machine {
    RememberingMachine() {
        set("cache_dir", scratch / "cache");
        options.environment = {{settings_variable, scratch.path()},
                               {cache_variable, scratch.path()},
                               {"ProgramData", scratch.path()},
                               {"BACKPLANE_SYSROOT", scratch.path()}};
    }

    void add_slow(const std::string &name, uint32_t kind,
                  std::map<std::string, std::string> claims = {}) {
        claims.insert({{"delay", "30"}, {"journal", scratch / name}});
        add(name, kind, claims);
    }

    // Of a mock's entry point, since the last time.
    size_t take_call_count(const std::string &name) const {
        const size_t count = callers(name).size();
        fs::remove(scratch / name);
        return count;
    }
};

} // namespace

TEST_CASE_METHOD(RememberingMachine,
                 "a slow plugin's good outcome is remembered until anything changes") {
    add_slow("slow", BP_KIND_GPU);
    const auto is_probed = [&] {
        verdicts();
        return take_call_count("slow") == 2;
    };
    CHECK(is_probed());
    CHECK_FALSE(is_probed());

    SECTION("the plugin") {
        write_file(directory / native_name("slow.so"), read_file(mock));
    }
    SECTION("a setting that it reads") {
        set("slow.rank", "7");
    }
    SECTION("a variable") {
        options.environment["SOME_DRIVER_OPTION"] = "1";
    }
    CHECK(is_probed());
    CHECK_FALSE(is_probed());

    set("slow.fault", "declines");
    CHECK(is_probed());
    CHECK(is_probed());

    set("slow.fault", "none");
    set("cache_dir", scratch / "tiny.gguf/cache");
    CHECK(is_probed());
    CHECK(is_probed());
}

TEST_CASE_METHOD(RememberingMachine, "a plugin for the CPU is remembered, however quick it is") {
    add("processor", BP_KIND_CPU, {{"journal", scratch / "processor"}});
    const json first = verdicts();
    CHECK(take_call_count("processor") == 2);
    CHECK(verdicts() == first);
    CHECK(take_call_count("processor") == 1);

    set("processor.fault", "aborts");
    check_verdict(verdicts()["processor"], "crashed", "while it looked for devices");
}

TEST_CASE_METHOD(RememberingMachine,
                 "a driver that turns faulty after a good probe spares the host") {
    const auto [fault, reason] = GENERATE(table<std::string, std::string>({
        {"aborts", "while it looked for devices"},
        {"bad-address", "while it looked for devices"},
        {"exits", "it called exit"},
        {"aborts-in-steps", "while it computed a known answer"},
    }));
    SKIP_UNLESS(!is_windows || fault.starts_with("aborts"),
                "there exit and raise end the process at once");
    add_slow("card", BP_KIND_GPU, {{"fault_file", scratch / "fault"}});
    const json expected_tokens = output_of(run())["tokens"];
    take_call_count("card");

    write_file(scratch / "fault", fault);
    const RunResult result = run();
    CHECK(take_call_count("card") == 1); // no child has tried it first
    CHECK(output_of(result)["tokens"] == expected_tokens);
    CHECK_THAT(result.err, has_text("warning: ") && has_text(reason));
    CHECK(output_of(run())["tokens"] == expected_tokens);
}

TEST_CASE_METHOD(Machine, "the listing of a healthy machine is short, and a failure is explained") {
    add("card", BP_KIND_GPU, {{"uuid", "1"}, {"rank", "200"}});
    add("lesser", BP_KIND_GPU, {{"uuid", "1"}});
    add("cpu-wide", BP_KIND_CPU, {{"fault", "declines"}});
    add("cuda", BP_KIND_GPU, {{"fault", "declines"}});
    add("second", BP_KIND_GPU, {{"devices", "0"}});
    options.environment["BACKPLANE_SYSROOT"] = scratch.path();
    const std::string healthy = host({"--list-devices"}).out;
    CHECK(std::ranges::count(healthy, '\n') == 4);
    CHECK_THAT(healthy,
               has_text("cpu0") && has_text("card0") &&
                   has_text("No driver or device for: cuda, second (the mock has no driver)"));
    CHECK_THAT(host({"--list-devices", "--verbose"}).out,
               has_text("lesser0") && has_text("cpu-wide") && has_text("install one"));

    add_faulty("aborts");
    CHECK_THAT(host({"--list-devices"}).out, has_text("Plugins that failed") &&
                                                 has_text("the firmware is too old") &&
                                                 has_text("update the plugin or its driver"));
}

TEST_CASE_METHOD(RememberingMachine, "a CPU variant that declines is asked again, but not probed") {
    add("cpu-wide", BP_KIND_CPU, {{"fault", "declines"}, {"journal", scratch / "cpu-wide"}});
    verdicts();
    CHECK(take_call_count("cpu-wide") == 2);
    check_verdict(verdicts()["cpu-wide"], "declined", "the mock has no driver");
    CHECK(take_call_count("cpu-wide") == 1);
}

TEST_CASE_METHOD(RememberingMachine, "a run starts no driver whose devices would not be chosen") {
    add_slow("better", BP_KIND_GPU, {{"uuid", "1"}, {"rank", "200"}});
    add_slow("lesser", BP_KIND_GPU, {{"uuid", "1"}});
    add_slow("built-in", BP_KIND_INTEGRATED, {{"uuid", "2"}});
    const auto devices = [&](const Words &more = {}) { return output_of(run(more))["devices"]; };

    CHECK(devices() == json{"better0", "cpu0"});
    CHECK(take_call_count("better") == 3); // two children, and the host
    CHECK(take_call_count("lesser") == 1);
    CHECK(take_call_count("built-in") == 1);

    CHECK(devices() == json{"better0", "cpu0"});
    CHECK(take_call_count("better") == 1);
    CHECK(take_call_count("lesser") == 0);
    CHECK(take_call_count("built-in") == 0);

    SECTION("but the listing does") {
        CHECK_THAT(host({"--list-devices", "--json"}).out,
                   has_text("lesser0") && has_text("built-in0"));
    }
    SECTION("unless one is named") {
        CHECK(devices({"--device", "lesser0"}) == json{"lesser0", "cpu0"});
    }
    SECTION("unless it is preferred") {
        set("devices.order", "lesser");
        CHECK(devices() == json{"lesser0", "cpu0"});
        CHECK(take_call_count("better") == 0);
    }
    SECTION("unless it has a card of its own") {
        set("lesser.uuid", "3");
        CHECK_THAT(run({"--verbose"}).err, has_text(native_name("built-in.so is not loaded")) &&
                                               !has_text(native_name("lesser.so is not loaded")));
        CHECK(take_call_count("lesser") == 3);
    }
    SECTION("unless the better one fails the known answer") {
        set("better.fault", "one-percent-off");
        CHECK(devices() == json{"lesser0", "cpu0"});
    }
    SECTION("unless the better one fails in the host alone") {
        set("better.fault", "declines-later");
        CHECK(devices() == json{"lesser0", "cpu0"});
    }
    SECTION("unless it has a warning to give") {
        set("lesser.fault", "warns");
        for (int turn = 0; turn < 2; ++turn) {
            CHECK_THAT(run().err, has_text("lesser: a second card is too old"));
        }
    }
}

TEST_CASE_METHOD(Machine, "a disabled plugin is not run") {
    add_faulty("leaves-marker");
    add("by-file", BP_KIND_GPU, {{"name", "by-name"}});
    set("plugins.disable", "Leaves-Marker,by-name");
    const json found = verdicts();
    check_verdict(found["leaves-marker"], "disabled", "plugins.disable");
    check_verdict(found["by-file"], "disabled", "plugins.disable");
    CHECK_FALSE(fs::exists(directory / "leaves-marker.marker"));
}

TEST_CASE_METHOD(Machine, "two plugins that export the same name each get their own") {
    fs::copy_file(build_path("test/lib/mock-twin.so"), directory / native_name("first.so"));
    fs::copy_file(build_path("test/lib/mock-twin.so"), directory / native_name("second.so"));
    const json found = verdicts();
    CHECK(found["first"]["status"] == "active");
    check_verdict(found["second"], "superseded", "has the same name");
}

TEST_CASE_METHOD(Machine,
                 "a plugin without devices stays loaded, and has some once they are named") {
    add("far", BP_KIND_REMOTE, {{"devices", "0"}});
    check_verdict(verdicts()["far"], "no-devices", "the mock has no driver");
    CHECK_THAT(host({"--list-devices", "--verbose"}).err, has_text("far: shut down"));

    set("far.hosts", "left,right");
    CHECK_THAT(host({"--list-devices"}).out, has_text("far0") && has_text("far1"));
    CHECK(output_of(run({"--device", "far1"}))["devices"] == json{"far1", "cpu0"});
}

TEST_CASE_METHOD(Machine, "the setting for GPUs alone fails a run that would be on the CPU") {
    add("card", BP_KIND_GPU, {{"fault", "one-percent-off"}});
    set("devices.gpu_only", "true");
    const RunResult refusal = run();
    CHECK(refusal.status == 1);
    CHECK_THAT(refusal.err, has_text("error: devices.gpu_only is set") && has_text("(card0: it"));
    CHECK(run({"--device", "none"}).status == 0);
    CHECK(run({"--set", "card.fault=none"}).status == 0);
}
