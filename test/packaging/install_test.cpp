// What `cmake --install` leaves, as users, administrators and plugin authors meet it.
#include "host_runs.hpp"
#include "setting_table.hpp"
#include "settings_file.hpp"
#include "tiny_model.hpp"
#include "words.hpp"

using namespace backplane;
using namespace backplane::test;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

const fs::path source = BACKPLANE_SOURCE_DIRECTORY;

// Installed with DESTDIR, and then moved.
struct Installed {
    Installed() {
        install();
        fs::rename(staged(BACKPLANE_PREFIX), prefix);
        write_gguf(tiny_model(), model);
        options.environment = {{"PATH", at(BACKPLANE_BINDIR).string() + ":" + std::getenv("PATH")},
                               {"PKG_CONFIG_PATH", at(BACKPLANE_LIBDIR "/pkgconfig")},
                               {"PREFIX", prefix},
                               // Mesa's drivers leak when they are unloaded.
                               {"VK_DRIVER_FILES", root / "no-driver"},
                               {"MODEL", model}};
        options.working_directory = root.path();
    }

    void install() const {
        const RunResult result = run_program({BACKPLANE_CMAKE_PROGRAM, "--install", build_path("")},
                                             {.environment = {{"DESTDIR", staged("/")}}});
        INFO(result.err);
        REQUIRE(result.status == 0);
    }

    fs::path staged(const fs::path &configured) const {
        return root / "stage" / configured.relative_path();
    }

    fs::path at(const fs::path &configured) const {
        return prefix / configured.lexically_relative(BACKPLANE_PREFIX);
    }

    std::string shell(const std::string &script, const std::string &program = "bash") const {
        const RunResult result = run_program({program, "-c", script}, options);
        INFO(script << '\n' << result.out << result.err);
        REQUIRE(result.status == 0);
        return result.out;
    }

    TemporaryDirectory root;
    fs::path prefix = fs::canonical(root.path()) / "moved";
    fs::path model = root / "model.gguf";
    RunOptions options;
};

std::string shell_blocks_of(const std::string &page) {
    std::string script = "set -e\n";
    bool is_inside = false;
    for (const std::string &line : split_list(page, '\n')) {
        if (line.starts_with("```")) {
            is_inside = line == "```sh";
        } else if (is_inside) {
            script += line + "\n";
        }
    }
    return script;
}

} // namespace

TEST_CASE_METHOD(Installed, "a moved prefix finds its parts, from / and through a link") {
    CHECK_FALSE(fs::exists(at(BACKPLANE_BINDIR "/host")));
    fs::create_symlink(at(BACKPLANE_BINDIR "/backplane"), root / "link");
    write_file(prefix / "etc/backplane/config.d/site.toml", "offline = true");
    options.environment["HF_HOME"] = root.path();
    options.working_directory = "/";
    const auto run = [&](const Words &arguments) {
        return run_program(joined({root / "link"}, arguments), options);
    };

    const json listing = output_of(run({"--list-devices", "--json"}));
    CHECK(listing["directories"][0] == at(BACKPLANE_LIBDIR "/backplane/plugins").string());
    const json result =
        output_of(run({"-m", model, "-p", "once", "-n", "4", "--device", "none", "--json"}));
    CHECK(result["tokens"].size() == 4);
    CHECK_THAT(run({"pull", "org/uncached"}).err,
               has_text("site.toml:1) forbids downloads")); // as the helper says
}

TEST_CASE_METHOD(Installed, "installing again leaves the administrator's settings alone") {
    const fs::path settings = staged(BACKPLANE_SYSCONFDIR "/backplane/config.toml");
    fs::remove(settings);
    install();
    CHECK(read_file(settings) == read_file(source / "packaging/config.toml"));
    write_file(settings, "threads = 3\n");
    install();
    CHECK(read_file(settings) == "threads = 3\n");
}

TEST_CASE("the unit runs the program under the prefix that it was installed to") {
    const TemporaryDirectory stage;
    const RunResult result = run_program({BACKPLANE_CMAKE_PROGRAM, "--install", build_path(""),
                                          "--prefix", "/opt/other", "--component", "server"},
                                         {.environment = {{"DESTDIR", stage.path()}}});
    REQUIRE(result.status == 0);
    CHECK_THAT(read_file(stage / "opt/other/lib/systemd/system/backplane.service"),
               has_text("\nExecStart=/opt/other/bin/backplane serve $OPTIONS\n"));
}

TEST_CASE_METHOD(Installed, "the commands of docs/plugins.md lead to a plugin that runs a model") {
    const std::string script = shell_blocks_of(read_file(source / "docs/plugins.md"));
    REQUIRE_THAT(script, has_text("backplane check-plugin") && has_text("pkg-config"));
    shell(script);

    // The one that CMake installed, and the one that was built without it.
    const std::string run = "backplane -m \"$MODEL\" -p once -n 8 --temp 0 --json ";
    const json on_cpu = json::parse(shell(run + "--device none"));
    for (const std::string flags : {"", "--plugin my-plugin/example.so"}) {
        const json result = json::parse(shell(run + "--device example " + flags));
        CHECK(result["devices"][0] == "example0");
        CHECK(result["tokens"] == on_cpu["tokens"]);
    }
    CHECK(shell("nm -D --defined-only --format=just-symbols my-plugin/example.so") ==
          "backplane_plugin_reg\n");
}

TEST_CASE_METHOD(Installed, "one installed header makes a plugin, under any name") {
    write_file(root / "vendor.c", "#include <backplane/plugin.h>\n"
                                  "BP_PLUGIN_ENTRY(host) {\n"
                                  "    host->explain(host, \"the card is asleep\", NULL);\n"
                                  "    return NULL;\n"
                                  "}\n");
    CHECK_THAT(shell("cc -std=c11 -shared -fPIC $(pkg-config --cflags backplane-plugin) vendor.c "
                     "-o \"$(pkg-config --variable=plugindir backplane-plugin)/libX-1.2.so\" && "
                     "backplane --list-devices"),
               has_text("the card is asleep"));
}

TEST_CASE_METHOD(Installed, "every command has a manual page with its options") {
    const std::string overview = read_file(at(BACKPLANE_MANDIR "/man1/backplane.1"));
    CHECK_THAT(overview, has_text(".BR backplane\\-run (1)") &&
                             has_text(".BR backplane\\-list\\-devices (1)"));
    CHECK_THAT(read_file(at(BACKPLANE_MANDIR "/man1/backplane-run.1")),
               has_text("\n.TP\n\\fB\\-m, \\-\\-model MODEL\\fR\n\\&A model") &&
                   has_text("\\-\\-n\\-gpu\\-layers N\\fR\n"));
    CHECK_THAT(read_file(at(BACKPLANE_MANDIR "/man5/backplane.toml.5")),
               has_text(BACKPLANE_SYSCONFDIR "/backplane/config.toml"));
}

TEST_CASE_METHOD(Installed, "bash completes commands, options and keys") {
    options.environment["FILE"] = at(BACKPLANE_DATADIR "/bash-completion/completions/backplane");
    const auto complete = [&](const std::string &words) {
        return shell("source \"$FILE\"; COMP_WORDS=(backplane " + words +
                     "); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); "
                     "_backplane backplane \"${COMP_WORDS[-1]}\" \"${COMP_WORDS[-2]}\"; "
                     "echo \"${COMPREPLY[*]}\"");
    };
    CHECK(complete("quan") == "quantize\n");
    CHECK(complete("run --top") == "--top-k --top-p\n");
    CHECK(complete("-m x --prof") == "--profile\n");
    CHECK(complete("config get thr") == "threads\n");
}

TEST_CASE_METHOD(Installed, "fish completes commands, options and keys") {
    SKIP_UNLESS(has_program("fish"), "fish is not installed");
    options.environment["FILE"] = at(BACKPLANE_DATADIR "/fish/vendor_completions.d/backplane.fish");
    options.environment["HOME"] = root.path();
    CHECK_THAT(
        shell("source $FILE; complete -C 'backplane quan'; complete -C 'backplane run --top'; "
              "complete -C 'backplane config get thr'",
              "fish"),
        has_text("quantize\tWrite") && has_text("--top-p\t") && has_text("threads\n"));
}

// zsh completes only on a terminal, so its builtins are replaced by ones that print.
TEST_CASE_METHOD(Installed, "zsh completes commands, options and keys") {
    SKIP_UNLESS(has_program("zsh"), "zsh is not installed");
    options.environment["FOLDER"] = at(BACKPLANE_DATADIR "/zsh/site-functions");
    CHECK_THAT(
        shell("fpath=($FOLDER); autoload _backplane; "
              "_describe() { print -l -- ${(P)2} }; compadd() { print -l -- $@ }; "
              "try() { words=(backplane $@) CURRENT=$(($# + 1)) PREFIX=$@[-1]; _backplane }; "
              "try quan; try run --top; try config get thr",
              "zsh"),
        has_text("\nquantize:Write") && has_text("\n--top-p:") && has_text("\nthreads\n"));
}

TEST_CASE("the commented settings file and the manual have every key") {
    const std::string commented = read_file(source / "packaging/config.toml");
    CHECK(parse_settings(commented, "config.toml").empty());

    std::string active;
    for (const std::string &line : split_list(commented, '\n')) {
        active +=
            (line.starts_with('#') && line.size() > 1 && line[1] != ' ' ? line.substr(1) : line) +
            "\n";
    }
    std::map<std::string, std::string> shown;
    for (const FileSetting &setting : parse_settings(active, "config.toml")) {
        shown[setting.key] = setting.entries && setting.entries->empty() ? "" : setting.text;
    }
    shown.at("cache_dir") = ""; // its default depends on the user

    const std::string manual = read_file(source / "docs/settings.md");
    for (const SettingDefinition &definition : setting_table()) {
        INFO(definition.key);
        REQUIRE(shown.contains(definition.key));
        CHECK(shown.at(definition.key) == definition.default_text);
        CHECK_THAT(manual, has_text("| `" + std::string(definition.key) + "` |"));
    }
}
