#include "settings.hpp"

#include <random>

#include "log.hpp"
#include "settings_file.hpp"
#include "testing.hpp"
#include "words.hpp"

using namespace backplane;
using namespace backplane::test;
namespace fs = std::filesystem;

namespace {

using Lines = std::vector<std::string>;

// A machine with a file for each layer, and the warnings that reading them gives.
struct Machine {
    Machine() {
        set_log_sink([this](LogLevel, std::string_view line) { warnings.emplace_back(line); });
        write_file(site, "");
    }
    ~Machine() { set_log_sink({}); }

    Settings load(const Lines &assignments = {}, SettingTable known = setting_table()) {
        warnings.clear();
        return {environment, {root / "etc", assignments, known}};
    }

    Settings load_user(const std::string &text, SettingTable known = setting_table()) {
        write_file(user, text);
        return load({}, known);
    }

    TemporaryDirectory root;
    Path site = root / "site/site.toml";
    Path user = root / "home/.config/backplane/config.toml";
    Settings::Environment environment = {{is_windows ? "USERPROFILE" : "HOME", root / "home"},
                                         {"APPDATA", root / "home/.config"},
                                         {"BACKPLANE_SITE_CONFIG", site}};
    Lines warnings;
};

constexpr SettingDefinition later_release[] = {
    {"cpu.workers", SettingType::count, "0", "", "threads"},
    {"patience", SettingType::seconds, "20", ""},
    {"names", SettingType::words, "", ""},
};

} // namespace

TEST_CASE("flags override the environment, which overrides the defaults") {
    CHECK(Settings().count("threads") == 0);
    CHECK(Settings().find("threads")->origin == "default");

    Settings settings(Settings::Environment{{"BACKPLANE_THREADS", "3"}});
    CHECK(settings.count("threads") == 3);
    CHECK(settings.find("threads")->origin == "BACKPLANE_THREADS");

    settings.assign("threads=5");
    settings.set("threads", {"7", Setting::Layer::environment, "a lower layer, read later"});
    CHECK(settings.count("threads") == 5);
    CHECK(settings.find("threads")->origin == "--set");
}

TEST_CASE("a plugin's keys need no declaration") {
    Settings settings(Settings::Environment{{"BACKPLANE_CUDA_DRIVER", "compat"}});
    CHECK(settings.find("cuda.driver")->text == "compat");
    CHECK_FALSE(settings.find("cuda.runtime"));

    settings.assign("cuda.driver=/a=b/libcuda.so");
    CHECK(settings.find("cuda.driver")->text == "/a=b/libcuda.so");
}

TEST_CASE("an empty variable counts as unset") {
    CHECK(Settings(Settings::Environment{{"BACKPLANE_THREADS", ""}}).count("threads") == 0);
}

TEST_CASE("a list of paths has no empty entries") {
    Settings settings;
    CHECK(settings.paths("plugins.path").empty());
    settings.assign(native_paths("plugins.path=:/a::/b c:"));
    CHECK(settings.paths("plugins.path") ==
          std::vector<std::filesystem::path>{native_paths("/a"), native_paths("/b c")});
}

TEST_CASE("a value of the wrong type is refused with its origin") {
    for (const std::string text : {"many", "-1", "2.5", "4 ", "99999999999"}) {
        CHECK_THROWS_WITH(Settings(Settings::Environment{{"BACKPLANE_THREADS", text}}),
                          has_text("'" + text + "'") && has_text("BACKPLANE_THREADS"));
    }
    CHECK_THROWS_WITH(Settings().assign("threads"), has_text("KEY=VALUE"));
    CHECK_THROWS_WITH(Settings().assign("=4"), has_text("KEY=VALUE"));
}

TEST_CASE("only a close word is suggested") {
    const std::vector<std::string> flags = {"-t", "--temp", "--top-k", "--threads"};
    CHECK(nearest_word("--tmep", flags) == "--temp");
    CHECK(nearest_word("-threads", flags) == "--threads");
    CHECK(nearest_word("--colour", flags).empty());
    CHECK(nearest_word("-x", flags).empty());
}

TEST_CASE_METHOD(Machine, "each layer overrides those before it") {
    const std::string key = GENERATE("threads", "cuda.portable");
    const std::string variable = key == "threads" ? "BACKPLANE_THREADS" : "BACKPLANE_CUDA_PORTABLE";
    const fs::path files[] = {root / "etc/config.toml", root / "etc/config.d/10-a.toml",
                              root / "etc/config.d/20-b.toml", site, user};
    for (const char *ignored : {"30-c.toml~", "30-c.toml.dpkg-old", ".#30-c.toml"}) {
        write_file(root / "etc/config.d" / ignored, "not TOML");
    }
    int value = 0;
    for (const fs::path &file : files) {
        write_file(file, "# a comment\n" + key + " = " + std::to_string(++value));
        CHECK(load().find(key)->text == std::to_string(value));
        CHECK(load().find(key)->origin == file.string() + ":2");
    }
    environment[variable] = "6";
    CHECK(load().find(key)->origin == variable);
    CHECK(load().values().at(key).text == "6");
    CHECK(load({key + "=7"}).find(key)->text == "7");
    CHECK(load({key + "=7"}).values().at(key).text == "7");
    CHECK(warnings.empty());
}

TEST_CASE_METHOD(Machine, "the user's folders follow XDG, and are never the working directory") {
    SKIP_ON_WINDOWS("the folders are those of APPDATA there");
    CHECK(Path(load().text("cache_dir")) == root / "home/.cache/backplane");
    write_file(root / "xdg/backplane/config.toml", "threads = 3");
    environment["XDG_CONFIG_HOME"] = environment["XDG_CACHE_HOME"] = root / "xdg";
    CHECK(Path(load().text("cache_dir")) == root / "xdg/backplane");
    CHECK(load().count("threads") == 3);

    environment = {{"XDG_CONFIG_HOME", "."}, {"XDG_CACHE_HOME", "."}};
    CHECK(load().text("cache_dir").empty());
    CHECK(warnings.empty());
}

TEST_CASE_METHOD(Machine, "values are read by their type") {
    const Settings settings = load_user("offline = true\ncache_dir = '~/c'\nthreads = 0x10\n"
                                        "plugins.path = ['/a', 'beside', '']\n"
                                        "[cuda]\nportable = false\nsearch_path = ['/x', '/y']\n"
                                        "[remote]\nhosts = ['a:1', 'b:2']\n");
    CHECK(settings.boolean("offline"));
    CHECK(Path(settings.text("cache_dir")) == root / "home/c");
    CHECK(settings.count("threads") == 16);
    CHECK(settings.paths("plugins.path") ==
          std::vector<fs::path>{user.root_path() / "a", user.parent_path() / "beside"});
    CHECK(settings.find("cuda.portable")->text == "false");
    CHECK(settings.find("cuda.search_path")->text == (is_windows ? "/x;/y" : "/x:/y"));
    CHECK(settings.find("remote.hosts")->text == "a:1,b:2");

    fs::remove(user);
    const Settings later = load({"patience=0.5", "names=a, b,, c "}, later_release);
    CHECK(later.seconds("patience") == 0.5);
    CHECK(later.words("names") == Lines{"a", "b", "c"});
    for (const char *text : {"patience=0", "patience=nan", "patience=1e9", "patience=5s"}) {
        CHECK_THROWS_WITH(load({text}, later_release), has_text("seconds"));
    }
}

TEST_CASE_METHOD(Machine, "files as Windows editors save them read the same") {
    const std::string crlf = "# \xC3\xA9\r\nthreads = 3\r\ncache_dir = '/\xC3\xA9'\r\n";
    const std::u16string wide = u"\uFEFF# \u00E9\r\nthreads = 3\r\ncache_dir = '/\u00E9'\r\n";
    std::string little_endian;
    std::string big_endian;
    for (const char16_t unit : wide) {
        little_endian += {static_cast<char>(unit & 0xFF), static_cast<char>(unit >> 8)};
        big_endian += {static_cast<char>(unit >> 8), static_cast<char>(unit & 0xFF)};
    }
    for (const std::string &text : {crlf, "\xEF\xBB\xBF" + crlf, crlf.substr(0, crlf.size() - 2),
                                    little_endian, big_endian}) {
        const Settings settings = load_user(text);
        CHECK(settings.count("threads") == 3);
        CHECK(settings.text("cache_dir") == user.root_name().string() + "/\xC3\xA9");
        CHECK(settings.find("cache_dir")->origin == user.string() + ":3");
    }
    CHECK(load_user("\xEF\xBB\xBF").count("threads") == 0);
}

TEST_CASE_METHOD(Machine, "a broken file is reported with its name, the line and the cause") {
    const auto [line, cause] = GENERATE(table<std::string, std::string>({
        {"cuda.driver = compat", "quotes"},
        {"[plugins", "expected ']'"},
        {"stream_from = 2", "redefine"},
        {"threads = -1", "whole number"},
        {"threads = [4]", "whole number"},
        {"offline = 'perhaps'", "true or false"},
        {"plugins.path = ['/a:;b']", "colon"},
        {"# caf\xE9 au lait", "UTF-8"},
    }));
    CHECK_THROWS_WITH(load_user("stream_from = 1\n" + line + "\n"),
                      has_text(user.string() + ":2") && has_text(cause));
}

TEST_CASE_METHOD(Machine, "a file that is too large or too deep is refused") {
    CHECK_THROWS_WITH(load_user(std::string(2 << 20, '#')), has_text("limit of 1 MiB"));
    CHECK_THROWS_WITH(load_user("a = " + std::string(100000, '[')), has_text("nested"));
    std::string key;
    for (int i = 0; i < 200000; ++i) {
        key += "a.";
    }
    CHECK_THROWS_WITH(load_user(key + "a = 1"), has_text("limit of 1000 dots"));
}

TEST_CASE_METHOD(Machine, "a file that cannot be read is named, and stops nothing") {
    fs::remove(site);
    fs::create_directories(user);
    CHECK(load().count("threads") == 0);
    REQUIRE(warnings.size() == 2);
    CHECK_THAT(warnings[0], has_text(site.string() + ": No such file"));
    CHECK_THAT(warnings[1],
               has_text(user.string() + (is_windows ? ": Permission denied" : ": Is a directory")));
}

TEST_CASE_METHOD(Machine, "an unknown key warns, and suggests the nearest") {
    const auto [text, warning] = GENERATE(table<std::string, std::string>({
        {"thraeds = 4", "did you mean threads?"},
        {"THREADS = 4", "did you mean threads?"},
        {"plugin.path = '/a'", "did you mean plugins.path?"},
        {"plugins.threads = 4", "did you mean threads?"},
        {"plugins.of_a_later_release = [{a = 1}, [2]]", "ignored"},
        {"colour = 2026-01-01", "ignored"},
    }));
    CHECK(load_user(text).count("threads") == 0);
    REQUIRE(warnings.size() == 1);
    CHECK_THAT(warnings[0], has_text(user.string() + ":1") && has_text(warning));
}

TEST_CASE_METHOD(Machine, "a mistyped variable warns") {
    environment["BACKPLANE_THREAD"] = "4";
    environment["BACKPLANE_PLUGIN_PATH"] = "/a";
    environment["BACKPLANE_API_KEY"] = "secret";
    CHECK_FALSE(load().values().contains("api.key"));
    CHECK(warnings == Lines{"BACKPLANE_THREAD is no setting; did you mean BACKPLANE_THREADS?"});
}

TEST_CASE_METHOD(Machine, "a plugin's key is doubted only if that plugin asks for one like it") {
    const Settings settings = load_user("cuda.drivre = 'compat'\nabsent.threads = 1\n"
                                        "remote.host1 = 'a'\nremote.host2 = 'b'");
    settings.warn_of_mistyped_plugin_keys();
    CHECK(warnings.empty());

    CHECK_FALSE(Settings(settings).find("cuda.driver"));
    CHECK(settings.find("remote.host1"));
    settings.warn_of_mistyped_plugin_keys();
    REQUIRE(warnings.size() == 1);
    CHECK_THAT(warnings[0], has_text("cuda.drivre") && has_text("did you mean cuda.driver?"));
}

TEST_CASE_METHOD(Machine, "a renamed setting keeps working") {
    write_file(site, "threads = 2");
    CHECK(load_user("threads = 3", later_release).count("cpu.workers") == 3);
    environment["BACKPLANE_THREADS"] = "4";
    CHECK(load({}, later_release).count("cpu.workers") == 4);
    REQUIRE(warnings.size() == 1);
    CHECK_THAT(warnings[0], has_text("threads") && has_text("is now called cpu.workers"));

    CHECK(load({"cpu.workers=5"}, later_release).count("cpu.workers") == 5);
    CHECK(warnings.empty());
    environment.erase("BACKPLANE_THREADS");
    CHECK(load_user("cpu.workers = 6\nthreads = 7", later_release).count("cpu.workers") == 6);
    CHECK(warnings.empty());
}

TEST_CASE("setting a key changes nothing else in the text") {
    const auto [before, key, after] = GENERATE(table<std::string, std::string, std::string>({
        {"", "k", "k = 5\n"},
        {"", "t.k", "[t]\nk = 5\n"},
        {"# why\nk   = 1 # how\n", "k", "# why\nk   = 5 # how\n"},
        {"\xEF\xBB\xBFk = '\xC3\xA9'\r\n", "k", "\xEF\xBB\xBFk = 5\r\n"},
        {"k = [\n  'a',\n] # end", "k", "k = 5 # end"},
        {"k = '''\na\n'''\nj = 1", "k", "k = 5\nj = 1"},
        {"j = 1", "k", "j = 1\nk = 5\n"},
        {"j = 1\r\n\r\n# of t\r\n[t]\r\n", "k", "j = 1\r\n\r\nk = 5\r\n# of t\r\n[t]\r\n"},
        {"[t] # of t\nj = 1\n[u]\n", "t.k", "[t] # of t\nk = 5\nj = 1\n[u]\n"},
        {"t.j = 1\n[u]\n", "t.k", "t.j = 1\nt.k = 5\n[u]\n"},
        {"t = { j = '\xC3\xA9', k = 1 }", "t.k", "t = { j = '\xC3\xA9', k = 5 }"},
        {"t = { j = 1 }", "t.k", "t = { k = 5, j = 1 }"},
        {"[u]\nk = 1", "t.k", "[u]\nk = 1\n\n[t]\nk = 5\n"},
    }));
    CHECK(with_setting(before, "file", key, "5") == after);
}

TEST_CASE("unsetting a key keeps every comment") {
    const auto [before, after] = GENERATE(table<std::string, std::string>({
        {"[t]\r\n# why\r\nk = 1\r\nj = 2\r\n", "[t]\r\n# why\r\nj = 2\r\n"},
        {"\xEF\xBB\xBFt.k = 1", "\xEF\xBB\xBF"},
        {"  t.k = [\n1,\n] # how\n", "  # how\n"},
        {"t = { k = 1, j = 2 }", "t = { j = 2 }"},
        {"t = { j = 2, k = 1 }", "t = { j = 2 }"},
        {"t = { k = 1 }", "t = { }"},
        {"k = 1", "k = 1"},
    }));
    CHECK(without_setting(before, "file", "t.k") == after);
}

TEST_CASE("a key that would displace another is refused") {
    CHECK_THROWS_WITH(with_setting("t = 1", "file", "t.k", "5"), has_text("edit the file"));
    CHECK_THROWS_WITH(with_setting("t.k = 1", "file", "t", "5"), has_text("edit the file"));
}

TEST_CASE("any run of changes leaves the values that it asked for") {
    const Lines keys = {"a", "b", "t.a", "t.b", "t.u.a", "v.a", "v.b", "w.a", "w.b"};
    const Lines texts = {"7", "007", "true", "", "a \"b\" \\ #c", "two\nlines\n[t]", "\xC3\xA9'"};
    std::mt19937 random(1);
    std::string text = "# first\nw.a = 'x'\nv = { a = 'y' } # second\n[t] # third";
    std::map<std::string, std::string> wanted = {{"w.a", "x"}, {"v.a", "y"}};
    for (int turn = 0; turn < 300; ++turn) {
        const std::string &key = keys[random() % keys.size()];
        if (random() % 3 == 0) {
            wanted.erase(key);
            text = without_setting(text, "file", key);
        } else {
            wanted[key] = texts[random() % texts.size()];
            text = with_setting(text, "file", key, toml_value(nullptr, wanted[key]));
        }
        std::map<std::string, std::string> found;
        for (const FileSetting &setting : parse_settings(text, "file")) {
            found[setting.key] = setting.text;
        }
        REQUIRE(found == wanted);
    }
    CHECK_THAT(text, has_text("# first") && has_text("# second") && has_text("# third"));
}
