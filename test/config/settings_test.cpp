#include "settings.hpp"

#include "testing.hpp"
#include "words.hpp"

using namespace backplane;
using namespace backplane::test;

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
    settings.assign("plugins.path=:/a::/b c:");
    CHECK(settings.paths("plugins.path") == std::vector<std::filesystem::path>{"/a", "/b c"});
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
