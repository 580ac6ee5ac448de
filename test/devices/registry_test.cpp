#include "registry.hpp"

#include <future>

#include "conventions.hpp"
#include "mock_plugins.hpp"
#include "plugin_source.hpp"
#include "testing.hpp"
#include "words.hpp"

using namespace backplane;
using namespace backplane::test;
namespace fs = std::filesystem;

namespace {

using Names = std::vector<std::string>;
using Paths = std::vector<fs::path>;

const Verdict &verdict_of(const Registry &registry, std::string_view file_stem) {
    for (const auto &plugin : registry.plugins()) {
        if (plugin->path().stem() == file_stem) {
            return plugin->verdict();
        }
    }
    throw std::runtime_error("no verdict on " + std::string(file_stem));
}

Names chosen(const Registry &registry, std::string_view text) {
    Names ids;
    for (const Device &device : choose_devices(registry, text)) {
        ids.push_back(device.id);
    }
    return ids;
}

Names ids_of(const Registry &registry) {
    Names ids;
    for (const Device &device : registry.devices()) {
        ids.push_back(device.id);
    }
    return ids;
}

void add_cpus(MockPlugins &mocks) {
    mocks.add("cpu-narrow", BP_KIND_CPU, {{"family", "cpu"}, {"rank", "1"}});
    mocks.add("cpu-wide", BP_KIND_CPU, {{"family", "cpu"}, {"rank", "2"}});
}

} // namespace

TEST_CASE("each source of plugin directories replaces the next") {
    const auto paths = [](const char *list) {
        const Names entries = split_list(native_paths(list), path_list_separator);
        return Paths(entries.begin(), entries.end());
    };
    Settings settings(Settings::Environment{{"BACKPLANE_PLUGIN_PATH", native_paths(":/one::/two")},
                                            {"BACKPLANE_PLUGINS_PATH", "/setting"}});
    settings.assign(native_paths("plugins.extra_path=/extra:/two"));
    CHECK(plugin_directories(settings, paths("/flag")) == paths("/flag:/extra:/two"));
    CHECK(plugin_directories(settings, {}) == paths("/one:/two:/extra"));

    settings = Settings(Settings::Environment{{"BACKPLANE_PLUGIN_PATH", native_paths(":")}});
    CHECK(plugin_directories(settings, {}).back() ==
          (is_windows ? "C:/Program Files/Backplane/plugins" : "/usr/local/lib/backplane/plugins"));
    settings.assign(native_paths("plugins.path=/setting"));
    CHECK(plugin_directories(settings, {}) == paths("/setting"));
}

TEST_CASE("every shared object counts, and counts once") {
    const TemporaryDirectory directory;
    const auto file = [&](const char *name) { return directory / native_name(name); };
    for (const char *name : {"b.so", "libA é.so", "notes.txt", "c.so.1"}) {
        write_file(file(name), "");
    }
    if (is_windows) {
        fs::create_hard_link(file("b.so"), file("link.so"));
    } else {
        fs::create_symlink("b.so", file("link.so"));
    }

    CHECK(plugin_files({file("libA é.so")}, {directory.path(), directory / "absent"}) ==
          Paths{file("libA é.so"), file("b.so")});
}

TEST_CASE("every plugin that gives no device gets a reason and a hint") {
    MockPlugins mocks;
    mocks.add("good", BP_KIND_GPU);
    mocks.add("idle", BP_KIND_GPU, {{"devices", "0"}});
    mocks.add("twin", BP_KIND_GPU, {{"name", "good"}});
    for (const char *fault : {"declines", "next-major", "cut-table", "no-submit", "claims-sampling",
                              "no-description"}) {
        mocks.add(fault, BP_KIND_GPU, {{"fault", fault}});
    }
    const Registry registry = mocks.open();

    const std::tuple<const char *, const char *, const char *> expected[] = {
        {"idle", "no-devices", "the mock has no driver"},
        {"twin", "superseded", "good.so has the same name"},
        {"declines", "declined", "the mock has no driver"},
        {"next-major", "incompatible", "ABI 2.0, and this host has ABI 1."},
        {"cut-table", "invalid", "too few"},
        {"no-submit", "invalid", "`submit`"},
        {"claims-sampling", "invalid", "lacks `sample`, although its device 0 supports"},
        {"no-description", "invalid", "description"},
    };
    for (const auto &[file, status, reason] : expected) {
        INFO(file);
        const Verdict &verdict = verdict_of(registry, file);
        CHECK(std::string(status_name(verdict.status)) == status);
        CHECK_THAT(verdict.reason, has_text(native_name(reason)));
        CHECK_FALSE(verdict.hint.empty());
    }
    REQUIRE(registry.devices().size() == 1);
    CHECK(registry.devices()[0].id == "good0");
}

TEST_CASE("tables of older and newer minor versions load") {
    MockPlugins mocks;
    mocks.add("newer", BP_KIND_GPU, {{"fault", "long-table"}});
    mocks.add("older", BP_KIND_GPU, {{"fault", "short-table"}});
    const Registry registry = mocks.open();

    REQUIRE(registry.devices().size() == 2);
    CHECK(registry.devices()[0].plugin->shutdown != nullptr);
    CHECK(registry.devices()[1].plugin->shutdown == nullptr); // it lies past the table's end
}

TEST_CASE("the best CPU variant is cpu0, and the others can be named") {
    MockPlugins mocks;
    add_cpus(mocks);
    const Registry registry = mocks.open();

    CHECK(choose_devices(registry, "").at(0).plugin_name == "cpu-wide");
    CHECK(registry.devices().at(0).is_default);
    CHECK(registry.devices().at(1).same_as == "cpu0");
    CHECK(verdict_of(registry, "cpu-narrow").status == PluginStatus::superseded);
    CHECK(chosen(registry, "") == Names{"cpu0"});
    CHECK(chosen(registry, "CPU-Narrow") == Names{"cpu1"});
    CHECK_THROWS_WITH(chosen(registry, "cpu0,cpu-narrow"), has_text("same hardware"));
}

TEST_CASE("one card reached by two routes counts once") {
    const auto identity = GENERATE(as<std::string>(), "uuid", "pci");
    MockPlugins mocks;
    add_cpus(mocks);
    mocks.add("generic", BP_KIND_GPU, {{identity, "7"}, {"rank", "100"}});
    mocks.add("native", BP_KIND_GPU, {{identity, "7"}, {"rank", "200"}});
    mocks.add("other", BP_KIND_GPU, {{identity, "8"}, {"rank", "100"}});
    const Registry registry = mocks.open();

    CHECK(chosen(registry, "") == Names{"native0", "other0", "cpu0"});
    CHECK(chosen(registry, "generic") == Names{"generic0", "cpu0"});
    CHECK(choose_devices(registry, "generic0").at(0).same_as == "native0");
}

TEST_CASE("two routes that only a third connects are one card too") {
    MockPlugins mocks;
    add_cpus(mocks);
    mocks.add("both", BP_KIND_GPU, {{"uuid", "7"}, {"pci", "7"}, {"rank", "200"}});
    mocks.add("left", BP_KIND_GPU, {{"uuid", "7"}});
    mocks.add("right", BP_KIND_GPU, {{"pci", "7"}});
    CHECK_THROWS_WITH(chosen(mocks.open(), "left,right"), has_text("same hardware"));
}

TEST_CASE("slices of a card stay apart, and the whole card is not counted beside them") {
    MockPlugins mocks;
    add_cpus(mocks);
    mocks.add("first", BP_KIND_GPU, {{"family", "slice"}, {"uuid", "1"}, {"pci", "7"}});
    mocks.add("second", BP_KIND_GPU, {{"family", "slice"}, {"uuid", "2"}, {"pci", "7"}});
    mocks.add("whole", BP_KIND_GPU, {{"uuid", "3"}, {"pci", "7"}, {"rank", "50"}});
    CHECK(chosen(mocks.open(), "") == Names{"slice0", "slice1", "cpu0"});
}

TEST_CASE("the default goes by kind before rank") {
    MockPlugins mocks;
    add_cpus(mocks);
    mocks.add("soft", BP_KIND_SOFTWARE, {{"rank", "900"}});
    CHECK(chosen(mocks.open(), "") == Names{"cpu0"});
    CHECK(chosen(mocks.open(), "soft0") == Names{"soft0", "cpu0"});
    CHECK_THROWS_WITH(chosen(mocks.open(), "gpu"), has_text("no plugin offers a GPU"));

    mocks.add("shared", BP_KIND_INTEGRATED, {{"rank", "800"}});
    CHECK(chosen(mocks.open(), "") == Names{"shared0", "cpu0"});
    CHECK(chosen(mocks.open(), "gpu") == Names{"shared0", "cpu0"});

    mocks.add("npu", BP_KIND_ACCELERATOR, {{"rank", "700"}});
    mocks.add("card", BP_KIND_GPU, {{"devices", "2"}});
    CHECK(chosen(mocks.open(), "") == Names{"card0", "card1", "npu0", "cpu0"});
    CHECK(chosen(mocks.open(), "gpu") == Names{"card0", "card1", "cpu0"});
}

TEST_CASE("named devices keep their order, and the CPU comes last") {
    MockPlugins mocks;
    add_cpus(mocks);
    mocks.add("card", BP_KIND_GPU, {{"devices", "2"}});
    const Registry registry = mocks.open();

    CHECK(chosen(registry, "CARD1,card0") == Names{"card1", "card0", "cpu0"});
    CHECK(chosen(registry, "card1,card") == Names{"card1", "card0", "cpu0"});
    CHECK(chosen(registry, "cpu-narrow,card1") == Names{"card1", "cpu1"});
    CHECK(chosen(registry, "none") == Names{"cpu0"});
}

TEST_CASE("none asks plugins for CPUs alone") {
    MockPlugins mocks;
    add_cpus(mocks);
    mocks.add("card", BP_KIND_GPU);

    CHECK(wanted_kinds("NONE") == BP_KIND_CPU);
    CHECK(chosen(mocks.open(wanted_kinds("none")), "") == Names{"cpu0"});
    CHECK(chosen(mocks.open(wanted_kinds("card")), "") == Names{"card0", "cpu0"});
}

TEST_CASE("a device that cannot be had is an error that says why") {
    MockPlugins mocks;
    mocks.add("card", BP_KIND_GPU, {{"fault", "declines"}});
    CHECK_THROWS_WITH(chosen(mocks.open(), ""), has_text(mocks.directory.path().string()));

    add_cpus(mocks);
    CHECK_THROWS_WITH(chosen(mocks.open(), "card0"), has_text("no driver; install one"));
    CHECK_THROWS_WITH(chosen(mocks.open(), "tpu0"),
                      has_text("tpu0") && has_text("cpu0 (cpu-wide)"));
}

TEST_CASE("devices are listed by family, the CPU's first") {
    MockPlugins mocks;
    add_cpus(mocks);
    mocks.add("cpu-widest", BP_KIND_CPU, {{"family", "cpu"}, {"rank", "150"}});
    mocks.add("generic", BP_KIND_GPU, {{"rank", "100"}});
    mocks.add("native", BP_KIND_GPU, {{"rank", "200"}, {"devices", "2"}});
    CHECK(ids_of(mocks.open()) == Names{"cpu0", "cpu1", "cpu2", "native0", "native1", "generic0"});
}

TEST_CASE("devices.order picks routes and their order, and skips what the machine lacks") {
    MockPlugins mocks;
    add_cpus(mocks);
    mocks.add("generic", BP_KIND_GPU, {{"uuid", "7"}, {"rank", "100"}});
    mocks.add("native", BP_KIND_GPU, {{"uuid", "7"}, {"rank", "200"}});
    mocks.add("other", BP_KIND_GPU, {{"devices", "2"}});
    CHECK(chosen(mocks.open(), "") == Names{"native0", "other0", "other1", "cpu0"});

    mocks.set("devices.order", "absent0,OTHER1,generic,cpu-narrow");
    const Registry registry = mocks.open();
    CHECK(chosen(registry, "") == Names{"other1", "generic0", "other0", "cpu1"});
    CHECK(chosen(registry, "other0,native0") == Names{"other0", "native0", "cpu1"});
    CHECK_THAT(verdict_of(registry, "native").reason, has_text("devices.order"));
}

TEST_CASE("the next route takes the place of one that computes wrongly") {
    MockPlugins mocks;
    add_cpus(mocks);
    mocks.set("cpu-wide.fault", "gives-nan");
    mocks.add("generic", BP_KIND_GPU, {{"uuid", "7"}, {"rank", "100"}});
    mocks.add("native", BP_KIND_GPU, {{"uuid", "7"}, {"rank", "200"}, {"fault", "gives-nan"}});
    Registry registry = mocks.open();
    CHECK(chosen(registry, "") == Names{"generic0", "cpu1"});
    CHECK(chosen(registry, "gpu") == Names{"generic0", "cpu1"});

    registry.verify_all();
    CHECK(ids_of(registry) == Names{"cpu1", "generic0"});
    CHECK(verdict_of(registry, "generic").status == PluginStatus::active);
}

TEST_CASE("of builds with one name, a given one wins, then the most devices, then the rank") {
    MockPlugins mocks;
    mocks.add("card.1", BP_KIND_GPU, {{"name", "card"}, {"rank", "1"}});
    mocks.add("card.2", BP_KIND_GPU, {{"name", "card"}, {"rank", "2"}});
    CHECK_THAT(verdict_of(mocks.open(), "card.1").reason, has_text("ranks higher"));
    mocks.set("card.1.devices", "2");
    CHECK_THAT(verdict_of(mocks.open(), "card.2").reason, has_text("serves more devices"));

    const Registry registry(mocks.settings,
                            {.directories = {mocks.directory.path()},
                             .files = {mocks.directory / native_name("card.2.so")}});
    CHECK_THAT(verdict_of(registry, "card.1").reason, has_text("came first"));
}

extern "C" bp_plugin_reg_fn example_reg;

TEST_CASE("threads may make registries at once, of files and of entry points that are linked in") {
    const auto choose = [] {
        return chosen(Registry(Settings(), {.files = {plugin_path("cpu-baseline")},
                                            .linked = {{"example", example_reg}},
                                            .scan_directories = false}),
                      "");
    };
    std::vector<std::future<Names>> results(4);
    std::ranges::generate(results, [&] { return std::async(std::launch::async, choose); });
    for (std::future<Names> &result : results) {
        CHECK(result.get() == Names{"example0", "cpu0"});
    }
}
