// The program and its files, as a user of Windows meets them.
#include <set>

#include "backplane/plugin.h"
#include "host_runs.hpp"
#include "library_file.hpp"
#include "words.hpp"

using namespace backplane;
using namespace backplane::test;
using nlohmann::json;
namespace fs = std::filesystem;

TEST_CASE("arguments arrive and results leave as the same UTF-8") {
    for (const std::string text : {"é жук 試 🦙", "*", R"(a "b\" \\ c\)", "two\nlines\x1a"}) {
        CHECK(run_host({"config", "get", "my.key", "--set", "my.key=" + text}).out == text + "\n");
    }
    CHECK(
        run_host({"config", "get", "my.key"}, {.environment = {{"backplane_my_key", "жук"}}}).out ==
        "жук\n");
}

TEST_CASE("settings live in ProgramData and APPDATA, and the cache in LOCALAPPDATA") {
    const TemporaryDirectory root;
    const RunOptions options{.environment = {{"ProgramData", root / "system"},
                                             {"APPDATA", root / "roaming"},
                                             {"LOCALAPPDATA", root / "local"}}};
    const auto config = [&](const Words &words) {
        return output_of(run_host(joined({"config", "--json"}, words), options));
    };
    CHECK(config({"set", "--system", "threads", "2"})["path"] ==
          (root / "system/backplane/config.toml").string());
    CHECK(config({"get", "threads"})["value"] == 2);
    CHECK(config({"set", "threads", "3"})["path"] ==
          (root / "roaming/backplane/config.toml").string());
    CHECK(config({"get", "threads"})["value"] == 3);
    CHECK(config({"set", "my.key", "/no/option"})["value"] == "/no/option");
    CHECK(config({"get", "cache_dir"})["value"] == (root / "local/backplane").string());

    config({"set", "plugins.path", R"(C:\one;D:\two three)"});
    CHECK(config({"get", "plugins.path"})["value"] == json{R"(C:\one)", R"(D:\two three)"});

    const RunResult relative =
        run_host({"config", "set", "threads", "1"}, {.environment = {{"APPDATA", "."}}});
    CHECK_THAT(relative.err, has_text("no user file to change; set APPDATA"));
}

TEST_CASE("a moved program finds its plugins and its helpers") {
    const TemporaryDirectory prefix;
    for (const auto &[from, to] :
         {std::pair("bin/host.exe", "bin/backplane.exe"),
          {"examples/example.dll", "lib/backplane/plugins/example.dll"},
          {"libexec/backplane/probe.exe", "libexec/backplane/probe.exe"}}) {
        write_file(prefix / to, read_file(build_path(from)));
    }
    const RunResult result = run_program({prefix / "bin/backplane.exe", "--list-devices", "-v"});
    CHECK_THAT(result.out, has_text("example0"));
    CHECK_THAT(result.err, !has_text("no probe"));
    CHECK_THAT(run_program({prefix / "bin/backplane.exe", "--help"}).out,
               has_text("Usage: backplane COMMAND"));
}

TEST_CASE("every plugin without a device says why, and what to do") {
    const json listing = output_of(run_host({"--list-devices", "--json"}));
    CHECK(listing["devices"].at(0)["id"] == "cpu0");
    CHECK(listing["devices"][0]["memory_free"] > 0);
    CHECK(listing["devices"][0]["properties"]["allowed_cores"] != "0");
    for (const json &plugin : listing["plugins"]) {
        INFO(plugin);
        if (plugin["status"] != "active" && plugin["status"] != "superseded") {
            CHECK(plugin["status"] == "declined");
            CHECK(plugin["reason"] != "");
            CHECK(plugin["hint"] != "");
            CHECK_THAT(plugin.dump(), !has_text(".so") && !has_text("Debian"));
        }
    }
}

TEST_CASE("the cluster helper says that it is not built") {
    const RunResult result = run_host({"run", "--cluster", "-m", "model.gguf", "-p", "a"});
    CHECK(result.status == 1);
    CHECK_THAT(result.err, has_text("--cluster is not built for Windows; "));
}

TEST_CASE("a helper that is missing is named") {
    const TemporaryDirectory prefix;
    write_file(prefix / "bin/backplane.exe", read_file(build_path("bin/host.exe")));
    for (const std::string helper : {"pull", "serve"}) {
        const RunResult result = run_program({prefix / "bin/backplane.exe", helper, "owner/name"});
        CHECK(result.status == 1);
        CHECK_THAT(result.err, has_text(helper + ".exe: ") && has_text("install or build it"));
    }
}

TEST_CASE("the DLLs export only their interface, and need only Windows' own") {
    const std::set<std::string> of_windows = {"advapi32.dll", "api-ms-win-core-synch-l1-2-0.dll",
                                              "kernel32.dll", "msvcrt.dll", "ntdll.dll"};
    const auto exports_of = [&](const fs::path &file) {
        const LibraryFile library = read_library_file(file);
        CHECK_FALSE(library.imports.empty());
        for (const std::string &name : library.imports) {
            INFO(file.string() << " needs " << name);
            CHECK(of_windows.contains(lower_case(name)));
        }
        return library.exports.value();
    };
    for (const fs::path &plugin : fs::directory_iterator(build_path("lib/backplane/plugins"))) {
        CHECK(exports_of(plugin) == Words{BP_PLUGIN_ENTRY_SYMBOL});
    }
    const Words functions = exports_of(build_path("bin/libbackplane.dll"));
    CHECK(functions.size() > 10);
    for (const std::string &name : functions) {
        CHECK_THAT(read_file(API_HEADER), has_text(name + "("));
    }
}
