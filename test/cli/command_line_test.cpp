#include "command_line.hpp"

#include "testing.hpp"

using namespace backplane;
using namespace backplane::test;

namespace {

struct Parsed {
    explicit Parsed(std::vector<std::string> arguments) {
        CommandLine line("host try", "Try things", std::move(arguments));
        line.option("-p,--prompt", "TEXT", prompt, "The text");
        line.option("-hf", "REPO", repository, "The repository");
        line.option("-n", "N", count, "Tokens");
        line.option("-ngl,--gpu-layers", "N", layers, "Layers");
        line.option("--temp", "T", temperature, "Temperature");
        line.option("--set", "KEY=VALUE", assignments, "Settings");
        line.flag("-nkvo", no_offload, "A flag");
        line.parse();
    }

    std::string prompt = "unset";
    std::string repository;
    int32_t count = 0;
    std::optional<uint32_t> layers;
    float temperature = 1;
    std::vector<std::string> assignments;
    bool no_offload = false;
};

} // namespace

TEST_CASE("long options may have one dash") {
    const Parsed parsed({"-ngl", "99", "-hf", "a/b", "-n", "-1", "-nkvo", "--temp=0.5"});
    CHECK(parsed.layers == 99U);
    CHECK(parsed.repository == "a/b");
    CHECK(parsed.count == -1);
    CHECK(parsed.no_offload);
    CHECK(parsed.temperature == 0.5F);
    CHECK(parsed.prompt == "unset");
}

TEST_CASE("a value stays a value, whatever it looks like") {
    for (const std::string value : {"-hf", "--help", "--", "", "[a,b]", "{}", "%%", "a=b", " x "}) {
        CHECK(Parsed({"-p", value, "-n", "1"}).prompt == value);
        CHECK(Parsed({"--prompt=" + value, "-n", "1"}).prompt == value);
    }
}

TEST_CASE("a repeated option collects its values, or takes the last") {
    const Parsed parsed({"--set", "a=1", "-n", "1", "--set", "b=2", "-n", "2"});
    CHECK(parsed.assignments == std::vector<std::string>{"a=1", "b=2"});
    CHECK(parsed.count == 2);
}

TEST_CASE("wrong usage names the option and the fault") {
    const std::pair<std::vector<std::string>, const char *> mistakes[] = {
        {{"--tmep", "1"}, "no option --tmep; did you mean --temp?"},
        {{"-nlg", "1"}, "no option -nlg; --help"},
        {{"--ngl", "1"}, "did you mean -ngl?"},
        {{"-np", "4"}, "no option -np; --help"},
        {{"--a", "-1", "--temp", "x", "-b"},
         "--a; --help lists the options\n       there is no option -b; --help lists the options\n"
         "       --temp: 'x' is not a number"},
        {{"--colour"}, "no option --colour; --help"},
        {{"-ngl"}, "-ngl needs a value"},
        {{"-ngl", "-1"}, "-ngl: '-1' is not a whole number, 0 or more"},
        {{"-n", "3x"}, "-n: '3x' is not a whole number"},
        {{"-n", "99999999999"}, "out of range"},
        {{"--temp", "nan"}, "is not a number"},
        {{"-nkvo=no"}, "takes no value"},
        {{"-p", "two", "words"}, "'words' belongs to no option"},
    };
    for (const auto &mistake : mistakes) {
        CHECK_THROWS_AS(Parsed(mistake.first), UsageError);
        CHECK_THROWS_WITH(Parsed(mistake.first), has_text(mistake.second));
    }
}

TEST_CASE("positional arguments are filled in order, and may begin with a dash after --") {
    using Words = std::vector<std::string>;
    const auto parse = [](Words arguments) {
        Words values = {"unset", "unset"};
        CommandLine line("host try", "Try things", std::move(arguments));
        line.positional("KEY", values[0], "A key");
        line.positional("[VALUE]", values[1], "Its value");
        line.parse();
        return values;
    };
    CHECK(parse({"a"}) == Words{"a", "unset"});
    CHECK(parse({"", "-"}) == Words{"", "-"});
    CHECK(parse({"a", "--", "--help"}) == Words{"a", "--help"});
    CHECK_THROWS_WITH(parse({}), "KEY is required; see host try --help");
    CHECK_THROWS_WITH(parse({"a", "--", "b", "c"}), has_text("'c' belongs to no option"));
    CHECK_THROWS_AS(parse({"-h"}), HelpRequest);
}
