// The faults that take PE files, exceptions or job objects.
#include <cstring>

#include "child_process.hpp"
#include "probed_machine.hpp"

#include "backplane/win32.hpp"

using namespace backplane;
using namespace backplane::test;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

win32::Handle open_process(const std::string &id) {
    return win32::Handle(OpenProcess(SYNCHRONIZE, FALSE, std::stoul(id)));
}

bool goes_away(const win32::Handle &process) {
    return !process || WaitForSingleObject(process.get(), 5000) == WAIT_OBJECT_0;
}

} // namespace

TEST_CASE_METHOD(Machine, "with every fault at once, each gets its cause and generation works") {
    const json expected_tokens = output_of(run())["tokens"];

    const std::string whole = read_file(mock);
    IMAGE_DOS_HEADER stub{};
    std::memcpy(&stub, whole.data(), sizeof stub);
    write_file(directory / "text.dll", "some text");
    write_file(directory / "empty.DLL", "");
    write_file(directory / "cut-off.dll", whole.substr(0, whole.size() / 3));
    write_file(directory / "cut-in-header.dll", whole.substr(0, 20));
    add_patched("foreign.dll", stub.e_lfanew + offsetof(IMAGE_NT_HEADERS, FileHeader.Machine) + 1,
                static_cast<char>(IMAGE_FILE_MACHINE_ARM64 >> 8));
    add_patched("needs-more.dll", whole.find("KERNEL32.dll"), '_');
    fs::copy_file(program, directory / "program.dll");
    fs::copy(build_path("test/lib/no-entry.dll"), directory.path());
    fs::create_directory(directory / "folder.dll");

    const std::tuple<const char *, const char *, const char *> files[] = {
        {"text", "invalid", "not a PE file"},
        {"empty", "invalid", "empty"},
        {"cut-off", "invalid", "cut off"},
        {"cut-in-header", "invalid", "cut off: it has 20 bytes"},
        {"foreign", "incompatible", "built for the architecture aarch64"},
        {"needs-more", "invalid", "(Windows error 126); it needs _ERNEL32.dll"},
        {"program", "invalid", "a program, and no DLL"},
        {"no-entry", "invalid", "does not export backplane_plugin_reg"},
        {"folder", "invalid", "a directory"},
    };
    const std::tuple<const char *, const char *, const char *> faults[] = {
        {"silent-null", "declined", "returned NULL"},
        {"next-major", "incompatible", "ABI 2.0, and this host has ABI 1."},
        {"garbage-table", "invalid", "its table is garbage"},
        {"garbage-pointer", "invalid", "garbage in `compile`"},
        {"constructor-crashes", "crashed", "while its file was loaded"},
        {"constructor-throws", "crashed", "while its file was loaded"},
        {"constructor-hangs", "timeout", "no answer in 5 s while its file was loaded"},
        {"aborts", "crashed", "abort) while it looked for devices"},
        {"throws", "crashed", "threw an exception (no such register)"},
        {"exits", "crashed", "called exit(0)"},
        {"illegal-instruction", "crashed", "illegal instruction"},
        {"crashes-in-shutdown", "crashed", "0xC0000005 (an access violation) while it shut down"},
        {"hangs", "timeout", "no answer in 5 s"},
        {"hangs-later", "timeout", "no answer in 5 s"},
    };
    for (const auto &[fault, status, reason] : faults) {
        add_faulty(fault);
    }
    add_faulty("noisy");
    set("plugins.timeout", "5"); // for all these children to start, which is slow under Wine

    const json found = verdicts();
    for (const auto &[file, status, reason] : files) {
        check_verdict(found.at(file), status, reason);
    }
    for (const auto &[fault, status, reason] : faults) {
        check_verdict(found.at(fault), status, reason);
    }
    CHECK(found["noisy"]["status"] == "active");

    const RunResult result = run({"--set", "hangs-later.journal=NUL"});
    CHECK(output_of(result)["tokens"] == expected_tokens);
    CHECK_THAT(result.err, has_text("going without " + (directory / "aborts.dll").string()) &&
                               has_text("going without " + (directory / "hangs.dll").string()));
    CHECK(callers("aborts").size() == 2); // once for each run: it never entered the host
    CHECK(callers("hangs-later").size() == 2);
}

TEST_CASE_METHOD(Machine, "no process is left behind, however the host ends") {
    add_faulty("forks-and-hangs");
    SECTION("after the time limit") {
        set("plugins.timeout", "2");
        CHECK(verdicts()["forks-and-hangs"]["status"] == "timeout");
    }
    SECTION("when it is killed") {
        std::string line = shell_word(program) + " --list-devices";
        for (const std::string &flag : flags) {
            line += " " + shell_word(flag);
        }
        STARTUPINFOW startup{.cb = sizeof startup};
        PROCESS_INFORMATION started{};
        REQUIRE(CreateProcessW(nullptr, win32::to_utf16(line).data(), nullptr, nullptr, FALSE,
                               DETACHED_PROCESS, nullptr, nullptr, &startup, &started));
        const win32::Handle handles[] = {win32::Handle(started.hProcess),
                                         win32::Handle(started.hThread)};
        while (callers("forks-and-hangs").size() < 2) {
            REQUIRE(WaitForSingleObject(started.hProcess, 20) == WAIT_TIMEOUT);
        }
        CHECK(open_process(callers("forks-and-hangs").back()) != nullptr);
        TerminateProcess(started.hProcess, 1);
    }
    REQUIRE(callers("forks-and-hangs").size() == 2);
    for (const std::string &process : callers("forks-and-hangs")) {
        CHECK(goes_away(open_process(process)));
    }
}

TEST_CASE_METHOD(Machine,
                 "nothing in the working directory is run, even for a plugin that needs it") {
    fs::copy_file(mock, scratch / "leaves-marker.dll");
    options = {.environment = {{"BACKPLANE_PLUGINS_EXTRA_PATH", ";"}, {"PATH", scratch.path()}},
               .working_directory = scratch.path()};
    CHECK(verdicts().size() == 1);
    CHECK_FALSE(fs::exists(scratch / "leaves-marker.marker"));

    add_patched("needs-more.dll", read_file(mock).find("KERNEL32.dll"), '_');
    fs::copy_file(mock, scratch / "_ERNEL32.dll");
    check_verdict(verdicts()["needs-more"], "invalid", "it needs _ERNEL32.dll");

    verdicts({"--plugin-dir", "."});
    CHECK(fs::exists(scratch / "leaves-marker.marker"));
}
