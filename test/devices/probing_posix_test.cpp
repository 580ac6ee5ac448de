// The faults that take ELF files, signals or permissions.
#include <elf.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <future>
#include <thread>

#include "probed_machine.hpp"

using namespace backplane;
using namespace backplane::test;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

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
