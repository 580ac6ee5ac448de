// `host config`, and how other commands meet the settings files.
#include <future>

#include "host_runs.hpp"

using namespace backplane::test;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

struct User {
    User() { write_file(site, "# the site's\nthreads = 2\n"); }

    RunResult config(const Words &arguments) const {
        return run_host(joined({"config"}, arguments), options);
    }

    TemporaryDirectory home;
    Path site = home / "site.toml";
    Path own = home / ".config/backplane/config.toml";
    RunOptions options{.environment = {{"HOME", home.path()},
                                       {"XDG_CONFIG_HOME", ""},
                                       {"APPDATA", home / ".config"},
                                       {"BACKPLANE_SITE_CONFIG", site}},
                       .working_directory = home.path()};
};

} // namespace

TEST_CASE_METHOD(User, "a user overrides the site's value, and takes that back") {
    CHECK(config({"get", "threads"}).out == "2\n");
    const RunResult set = config({"set", "threads", "5"});
    CHECK(set.status == 0);
    CHECK(set.err.empty());
    CHECK(
        output_of(config({"get", "threads", "--json"})) ==
        json{{"key", "threads"}, {"value", 5}, {"layer", "user"}, {"origin", own.string() + ":1"}});

    CHECK_THAT(config({"set", "--site", "threads", "3"}).err,
               has_text(own.string() + ":1 overrides"));
    CHECK(read_file(site) == "# the site's\nthreads = 3\n");
    CHECK(config({"unset", "threads"}).status == 0);
    CHECK(config({"get", "threads"}).out == "3\n");
}

TEST_CASE_METHOD(User, "show gives each value with its origin, as a settings file") {
    options.environment["BACKPLANE_CUDA_DRIVER"] = "compat";
    const std::string listing = config({"show", "--set", native_paths("plugins.path=/a:/b")}).out;
    CHECK_THAT(listing, has_text("# " + site.string() + ":2\n") && has_text("# default\n") &&
                            has_text("# BACKPLANE_CUDA_DRIVER\n") && has_text("# --set\n") &&
                            has_text(own.string() + " (absent)"));

    options.environment.erase("BACKPLANE_CUDA_DRIVER");
    write_file(own, listing);
    std::map<std::string, json> values;
    const json shown = output_of(config({"show", "--json"}));
    for (const json &setting : shown["settings"]) {
        CHECK(setting["layer"] == "user");
        values[setting["key"]] = setting["value"];
    }
    CHECK(values["plugins.path"] == json{native_paths("/a"), native_paths("/b")});
    CHECK(values["cuda.driver"] == "compat");
    CHECK(values["offline"] == false);
}

TEST_CASE_METHOD(User, "set writes by type, through a link, and keeps the file's permissions") {
    SKIP_ON_WINDOWS("it needs symbolic links and POSIX permissions");
    const Path real = home / "dotfiles/backplane.toml";
    write_file(real, "# mine\n");
    fs::permissions(real, fs::perms::owner_read | fs::perms::owner_write);
    fs::create_directories(own.parent_path());
    fs::create_symlink(real, own);

    config({"set", "offline", "Yes"});
    config({"set", "plugins.path", "here:/a b"});
    CHECK(read_file(real) == "# mine\noffline = true\n\n[plugins]\npath = [\"" +
                                 (fs::canonical(home.path()) / "here").string() +
                                 "\", \"/a b\"]\n");
    CHECK(fs::is_symlink(own));
    CHECK(fs::status(real).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
    CHECK(std::distance(fs::directory_iterator(real.parent_path()), {}) == 1);
}

TEST_CASE_METHOD(User, "changes made at the same time are all kept") {
    std::vector<std::future<RunResult>> runs;
    for (const std::string name : {"a", "b", "c", "d", "e", "f"}) {
        runs.push_back(std::async(std::launch::async,
                                  [this, name] { return config({"set", "mine." + name, "1"}); }));
    }
    for (auto &run : runs) {
        CHECK(run.get().status == 0);
    }
    CHECK(std::ranges::count(read_file(own), '=') == 6);
}

TEST_CASE_METHOD(User, "wrong usage of config writes nothing") {
    const auto [arguments, status, message] = GENERATE(table<Words, int, std::string>({
        {{"set", "threads", "many"}, 2, "whole number"},
        {{"set", "threads"}, 2, "set KEY VALUE"},
        {{"set", "a = 1\nb", "1"}, 2, "is no key"},
        {{"set", "a.b", "caf\xE9"}, 2, "UTF-8"},
        {{"show", "--site"}, 2, "only with set"},
        {{"show", "--set", "threads=x"}, 2, "whole number"},
        {{"get", "thread"}, 1, "did you mean threads?"},
    }));
    if (is_windows && message == "UTF-8") {
        return; // arguments are Unicode there, and not bytes
    }
    const RunResult result = config(arguments);
    CHECK(result.status == status);
    CHECK_THAT(result.err, has_text(message));
    CHECK_FALSE(fs::exists(own));
}

TEST_CASE_METHOD(User, "a bad value stops a command, but not the help or its own repair") {
    write_file(own, "threads = 'many'\n");
    const RunResult refusal = run_host({"--list-devices"}, options);
    CHECK(refusal.status == 1);
    CHECK_THAT(refusal.err, has_text(own.string() + ":1"));
    CHECK(run_host({"run", "--help"}, options).status == 0);
    CHECK(run_host({"--version"}, options).status == 0);

    CHECK(config({"set", "threads", "4"}).status == 0);
    CHECK(config({"get", "threads"}).out == "4\n");

    write_file(own, "threads = \n");
    CHECK(config({"set", "threads", "4"}).status == 1);
    CHECK(read_file(own) == "threads = \n");
}
