// Plugins at their worst, as a user of the program meets them.
#include <elf.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <future>
#include <iterator>
#include <sstream>
#include <thread>

#include "host_runs.hpp"
#include "mock_plugins.hpp"
#include "tiny_model.hpp"

using namespace backplane;
using namespace backplane::test;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

const fs::path mock = build_path("test/lib/mock-plugin.so");

// The plugins of a listing.
json by_stem(const json &listing) {
    json found;
    for (const json &plugin : listing["plugins"]) {
        found[fs::path(plugin["path"].get<std::string>()).stem().string()] = plugin;
    }
    return found;
}

// A directory with cpu-baseline in it, and a model.
struct Machine : MockPlugins {
    Machine() {
        fs::create_symlink(plugin_path("cpu-baseline"), directory / "cpu-baseline.so");
        write_gguf(tiny_model(), scratch / "tiny.gguf");
    }

    void add_faulty(const std::string &fault) {
        add(fault, BP_KIND_ACCELERATOR, {{"fault", fault}, {"journal", scratch / fault}});
    }

    // A copy of the mock with one byte changed.
    void add_patched(const std::string &file, size_t offset, char value) const {
        std::string bytes = read_file(mock);
        bytes.at(offset) = value;
        write_file(directory / file, bytes);
    }

    RunResult host(const Words &arguments) const {
        return run_program(joined(joined({program}, flags), arguments), options);
    }

    RunResult run(const Words &more = {}) const {
        return host(joined({"run", "-m", scratch / "tiny.gguf", "-p", "once", "-n", "8", "-t", "1",
                            "--temp", "0", "--json"},
                           more));
    }

    json verdicts(const Words &more = {}) const {
        return by_stem(output_of(host(joined({"--list-devices", "--json"}, more))));
    }

    // The processes in which the entry point of a mock has run.
    Words callers(const std::string &name) const {
        std::istringstream lines(fs::exists(scratch / name) ? read_file(scratch / name) : "");
        return {std::istream_iterator<std::string>(lines), {}};
    }

    TemporaryDirectory scratch;
    std::string program = build_path("bin/host");
    RunOptions options;
};

void check_verdict(const json &verdict, const std::string &status, const std::string &reason) {
    INFO(verdict);
    CHECK(verdict.at("status") == status);
    CHECK_THAT(verdict.at("reason"), has_text(reason));
    CHECK(verdict.at("hint") != "");
}

// One that is dead, and waits for init to collect it, counts as gone.
bool goes_away(const std::string &process) {
    for (int turn = 0; turn < 500; ++turn) {
        std::string status;
        std::getline(std::ifstream("/proc/" + process + "/stat"), status);
        if (status.empty() || status.find(") Z ") != std::string::npos) {
            return true;
        }
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    return false;
}

} // namespace

TEST_CASE_METHOD(Machine, "with every fault at once, each gets its cause and generation works") {
    const json expected_tokens = output_of(run())["tokens"];

    const std::string whole = read_file(mock);
    write_file(directory / "text.so", "INPUT(libother.so.1)\n");
    write_file(directory / "empty.so", "");
    write_file(directory / "cut-off.so", whole.substr(0, whole.size() / 3));
    write_file(directory / "cut-in-header.so", whole.substr(0, 20));
    add_patched("foreign.so", offsetof(Elf64_Ehdr, e_machine), EM_S390);
    add_patched("wrong-class.so", EI_CLASS, ELFCLASS32);
    add_patched("object.so", offsetof(Elf64_Ehdr, e_type), ET_REL);
    add_patched("needs-more.so", whole.find("libc.so.6") + 3, '_');
    fs::copy(build_path("test/lib/no-entry.so"), directory.path());
    fs::create_directory(directory / "folder.so");
    fs::create_symlink("gone.so.1", directory / "dangling.so");
    fs::create_symlink("loop.so", directory / "loop.so");
    REQUIRE(mkfifo((directory / "pipe.so").c_str(), 0600) == 0);

    const std::tuple<const char *, const char *, const char *> files[] = {
        {"text", "invalid", "not an ELF file"},
        {"empty", "invalid", "empty"},
        {"cut-off", "invalid", "cut off"},
        {"cut-in-header", "invalid", "cut off: it has 20 bytes"},
        {"foreign", "incompatible", "built for the architecture s390"},
        {"wrong-class", "incompatible", "(32-bit)"},
        {"object", "invalid", "no shared object"},
        {"needs-more", "invalid", "lib_.so.6"},
        {"no-entry", "invalid", "does not export backplane_plugin_reg"},
        {"folder", "invalid", "a directory"},
        {"dangling", "invalid", "a link to gone.so.1"},
        {"loop", "invalid", "symbolic links"},
        {"pipe", "invalid", "a named pipe"},
    };
    const std::tuple<const char *, const char *, const char *> faults[] = {
        {"silent-null", "declined", "returned NULL"},
        {"next-major", "incompatible", "ABI 2.0, and this host has ABI 1."},
        {"garbage-table", "invalid", "its table is garbage"},
        {"garbage-pointer", "invalid", "garbage in `compile`"},
        {"constructor-crashes", "crashed", "segmentation fault) while its file was loaded"},
        {"constructor-throws", "crashed", "too early"},
        {"aborts", "crashed", "abort) while it looked for devices, after printing \"the firmware"},
        {"throws", "crashed", "threw an exception (no such register)"},
        {"exits", "crashed", "called exit(0)"},
        {"illegal-instruction", "crashed", "illegal instruction"},
        {"crashes-in-shutdown", "crashed", "while it shut down"},
        {"destructor-crashes", "crashed", "while it shut down"},
        {"hangs", "timeout", "no answer in 2 s"},
        {"hangs-later", "timeout", "no answer in 2 s"},
    };
    for (const auto &[fault, status, reason] : faults) {
        add_faulty(fault);
    }
    add_faulty("noisy");
    set("plugins.timeout", "2");

    // Both runs spend their time waiting, so they do it together.
    auto listing =
        std::async(std::launch::async, [&] { return host({"--list-devices", "--json"}); });
    const RunResult result = run({"--set", "hangs-later.journal=/dev/null"});
    CHECK(output_of(result)["tokens"] == expected_tokens);
    CHECK_THAT(result.err, has_text("going without " + (directory / "aborts.so").string()));

    const json found = by_stem(output_of(listing.get()));
    for (const auto &[file, status, reason] : files) {
        check_verdict(found.at(file), status, reason);
    }
    for (const auto &[fault, status, reason] : faults) {
        check_verdict(found.at(fault), status, reason);
    }
    CHECK(found["noisy"]["status"] == "active");
    CHECK(callers("aborts").size() == 2); // once for each run: it never entered the host
    CHECK(callers("hangs-later").size() == 2);
}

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

TEST_CASE_METHOD(Machine, "no process is left behind, however the host ends") {
    add_faulty("forks-and-hangs");
    SECTION("after the time limit") {
        set("plugins.timeout", "1");
        CHECK(verdicts()["forks-and-hangs"]["status"] == "timeout");
    }
    SECTION("after a signal") {
        // The host takes the shell's place, since a job in the background would ignore SIGINT.
        const int signal = GENERATE(SIGINT, SIGKILL);
        const char *script = R"sh(signal=$0 journal=$1; shift
            (until [ "$(cat "$journal" | wc -l)" = 2 ]; do sleep 0.02; done; kill -$signal $$) &
            exec env --default-signal=INT "$@")sh";
        options.launcher = {"sh", "-c", script, std::to_string(signal),
                            scratch / "forks-and-hangs"};
        CHECK(host({"--list-devices"}).status == 128 + signal);
    }
    REQUIRE(callers("forks-and-hangs").size() == 2);
    for (const std::string &process : callers("forks-and-hangs")) {
        CHECK(goes_away(process));
    }
}

TEST_CASE_METHOD(Machine, "a program that ignores its children gets the same verdicts") {
    add_faulty("aborts");
    options.launcher = {"env", "--ignore-signal=CHLD"};
    const json found = verdicts();
    check_verdict(found["aborts"], "crashed", "while it looked for devices");
    CHECK(found["cpu-baseline"]["status"] == "active");
}

TEST_CASE_METHOD(Machine, "without a probe, plugins load directly and --verbose says so") {
    add_faulty("throws");
    SECTION("the helper is deleted") {
        fs::create_directories(scratch / "bin");
        fs::copy(program, scratch / "bin");
        program = scratch / "bin/host";
    }
    SECTION("the setting is off") {
        set("plugins.probe", "false");
    }
    const RunResult result = run({"--verbose"});
    CHECK(output_of(result)["tokens"].size() == 8);
    CHECK_THAT(result.err, has_text("cpu-baseline.so is loaded directly, with no probe") &&
                               has_text("no such register"));
}

TEST_CASE_METHOD(Machine, "a slow plugin's good outcome is remembered until anything changes") {
    add("slow", BP_KIND_GPU, {{"delay", "30"}, {"journal", scratch / "slow"}});
    set("cache_dir", scratch / "cache");
    options.environment = {{"XDG_CONFIG_HOME", scratch.path()},
                           {"XDG_CACHE_HOME", scratch.path()},
                           {"BACKPLANE_SYSROOT", scratch.path()}};
    const auto is_probed = [&] {
        fs::remove(scratch / "slow");
        verdicts();
        return callers("slow").size() == 2;
    };
    CHECK(is_probed());
    CHECK_FALSE(is_probed());

    SECTION("the plugin") {
        write_file(directory / "slow.so", read_file(mock));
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
    set("cache_dir", "/dev/null/cache");
    CHECK(is_probed());
    CHECK(is_probed());
}

TEST_CASE_METHOD(Machine, "nothing in the working directory is run") {
    fs::copy_file(mock, scratch / "leaves-marker.so");
    write_file(directory / "gr\xc3\xb6\xc3\x9f"
                           "e \xff.so",
               "");
    options = {.environment = {{"LC_ALL", "C"}, {"BACKPLANE_PLUGINS_EXTRA_PATH", ":"}},
               .working_directory = scratch.path()};
    CHECK(verdicts().size() == 2);
    CHECK_FALSE(fs::exists(scratch / "leaves-marker.marker"));

    verdicts({"--plugin-dir", "."});
    CHECK(fs::exists(scratch / "leaves-marker.marker"));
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

TEST_CASE_METHOD(Machine, "root refuses a plugin that another user could write or replace") {
    SKIP_UNLESS(geteuid() == 0, "the rule is for root");
    const fs::path file = scratch / "above/folder/guarded.so";
    write_file(file, read_file(mock));
    fs::create_symlink(file, directory / "guarded.so");
    fs::permissions(scratch / "above", fs::perms::all | fs::perms::sticky_bit);
    CHECK(verdicts()["guarded"]["status"] == "active");

    const fs::path weak = scratch / GENERATE("above/folder/guarded.so", "above/folder", "");
    SECTION("by its mode") {
        fs::permissions(weak, fs::perms::others_write, fs::perm_options::add);
        check_verdict(verdicts()["guarded"], "invalid", "can be written by everyone");
    }
    SECTION("by its owner or group") {
        if (chown(weak.c_str(), 0, 54321) == 0) { // a user namespace may have no other ids
            fs::permissions(weak, fs::perms::group_write, fs::perm_options::add);
            check_verdict(verdicts()["guarded"], "invalid", "can be written by group 54321");
            REQUIRE(chown(weak.c_str(), 54321, 0) == 0);
            check_verdict(verdicts()["guarded"], "invalid", "belongs to user 54321");
        }
    }
}

TEST_CASE_METHOD(Machine, "two plugins that export the same name each get their own") {
    fs::copy_file(build_path("test/lib/mock-twin.so"), directory / "first.so");
    fs::copy_file(build_path("test/lib/mock-twin.so"), directory / "second.so");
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
