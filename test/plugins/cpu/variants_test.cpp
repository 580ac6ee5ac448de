// Each CPU variant as a user meets it: on this processor, and on older ones that qemu emulates.
#include <algorithm>
#include <sstream>

#include "host_runs.hpp"

using namespace backplane::test;
using nlohmann::json;

namespace {

constexpr bool is_sanitized = !std::string_view(BACKPLANE_SANITIZE).empty();

const Words all_variants =
    joined(cpu_plugins, {plugin_path("cpu-avxvnni"), plugin_path("cpu-amx")});

Path path_of(const std::string &variant) {
    return variant.starts_with("emulated-") ? build_path("test/lib/" + variant + ".so")
                                            : plugin_path(variant);
}

// Empty if the variant can run here.
std::string refusal_of(const std::string &variant) {
    if (variant.starts_with("emulated-") && !BACKPLANE_HAS_EMULATED_VARIANTS) {
        return "builds for Windows and with a sanitizer have no emulated variants";
    }
    const json listing = output_of(run_host_with({path_of(variant)}, {"--list-devices", "--json"}));
    const json &plugin = listing.at("plugins").at(0);
    return plugin["status"] == "declined" ? variant + ": " + plugin["reason"].get<std::string>()
                                          : "";
}

void check_top_five(const json &actual, const json &expected) {
    REQUIRE(actual.size() == 5);
    for (size_t rank = 0; rank < 5; ++rank) {
        CHECK(actual[rank]["id"] == expected[rank]["id"]);
        CHECK_THAT(actual[rank]["logprob"].get<double>(),
                   WithinAbs(expected[rank]["logprob"].get<double>(), 0.02));
    }
}

void check_generation(const std::string &variant) {
    SKIP_WITHOUT_TEST_DATA();
    const std::string refusal = refusal_of(variant);
    SKIP_UNLESS(refusal.empty(), refusal);

    const Stories stories;
    const Words command = joined(stories.command(), {"--device", variant, "--logprobs", "5"});
    for (const char *threads : {"1", "2", "5"}) {
        for (const Words &flags : {Words{}, {"-b", "1"}, {"-b", "3"}, {"--no-mmap"}}) {
            CAPTURE(threads, flags);
            const RunResult run =
                run_host_with({path_of(variant)}, joined(joined(command, flags), {"-t", threads}));
            const json result = output_of(run);
            CHECK_THAT(run.err, has_text(variant));
            CHECK(result["prompt_tokens"] == stories.expected["prompt_ids"]);
            CHECK(result["tokens"] == stories.expected["expected_ids"]);
            CHECK(result["text"] == stories.expected["expected_text"]);
            const json &top_fives = stories.expected.at("top5");
            for (size_t step = 0; step < top_fives.size(); ++step) {
                CAPTURE(step);
                check_top_five(result["logprobs"].at(step), top_fives[step]);
            }
        }
    }
}

void check_conformance(const std::string &variant) {
    const std::string refusal = refusal_of(variant);
    SKIP_UNLESS(refusal.empty(), refusal);

    const RunResult run = run_host({"check-plugin", path_of(variant), "--json"});
    INFO(run.err);
    const json report = json::parse(run.out);
    for (const json &result : report["cases"]) {
        INFO(result);
        CHECK(result["status"] == "passed");
    }
    CHECK(report["passed"] > 0);
    CHECK(run.status == 0);
}

// Several blocks of tokens and runs of strips, on thread counts that cut them differently.
void check_long_prompt(const std::string &variant) {
    SKIP_WITHOUT_TEST_DATA();
    const std::string refusal = refusal_of(variant);
    SKIP_UNLESS(refusal.empty(), refusal);

    const Stories stories;
    const TemporaryDirectory directory;
    std::string text;
    while (text.size() < 5000) {
        text += stories.expected.at("expected_text").get<std::string>();
    }
    write_file(directory / "text", text);
    const auto perplexity = [&](const std::string &plugin, const char *threads) -> double {
        return output_of(
            run_host_with({path_of(plugin)},
                          {"perplexity", "-m", data_path(Stories::name), "-f", directory / "text",
                           "-c", "500", "-t", threads, "--json"}))["perplexity"];
    };
    const double alone = perplexity(variant, "1");
    CHECK_THAT(alone, WithinRel(perplexity("cpu-baseline", "1"), 0.005));
    CHECK(perplexity(variant, "3") == alone);
}

// `refusals` has a part of the reason of each variant that must decline.
void check_emulated(const std::string &processor, const std::string &chosen,
                    std::map<std::string, std::string> refusals) {
    refusals.insert({{"cpu-avxvnni", "avxvnni"}, {"cpu-amx", "amx-tile, amx-bf16"}});
    SKIP_WITHOUT_TEST_DATA();
    SKIP_ON_WINDOWS("qemu runs only Linux programs");
    SKIP_UNLESS(has_program("qemu-x86_64"), "qemu-x86_64 is not installed");
    SKIP_UNLESS(!is_sanitized, "qemu cannot map a sanitizer's shadow memory");
    const RunOptions emulated{.launcher = {"qemu-x86_64", "-cpu", processor}};

    const json listing =
        output_of(run_host_with(all_variants, {"--list-devices", "--json"}, emulated));
    CHECK(listing["devices"].at(0)["plugin"] == chosen);
    REQUIRE(listing["plugins"].size() == all_variants.size());
    for (const json &plugin : listing["plugins"]) {
        INFO(plugin);
        const auto refusal = refusals.find(plugin["name"]);
        CHECK((plugin["status"] == "declined") == (refusal != refusals.end()));
        if (refusal != refusals.end()) {
            CHECK_THAT(plugin["reason"], has_text(refusal->second));
        }
    }

    const Stories stories;
    const RunResult run = run_host_with(all_variants, stories.command(), emulated);
    CHECK(output_of(run)["text"] == stories.expected["expected_text"]);
    CHECK_THAT(run.err, has_text(chosen));
}

} // namespace

TEST_CASE("a variant declines only where the compiler's own check of the processor fails") {
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni");
    CHECK(refusal_of("cpu-baseline").empty());
    CHECK(refusal_of("cpu-avx2").empty() == avx2);
    CHECK(refusal_of("cpu-avx512").empty() == avx512);
    CHECK(refusal_of("cpu-avxvnni").empty() == (avx2 && __builtin_cpu_supports("avxvnni")));

    // The kernel has the last word on tiles.
    const std::string refusal = refusal_of("cpu-amx");
    CHECK((refusal.empty() || refusal.find("the kernel refused") != std::string::npos) ==
          (avx512 && __builtin_cpu_supports("amx-bf16")));
}

TEST_CASE("the widest variant that can run is the default") {
    const Words widest_first = {"cpu-amx", "cpu-avx512", "cpu-avxvnni", "cpu-avx2", "cpu-baseline"};
    const auto widest = std::ranges::find(widest_first, "", refusal_of);
    const json listing = output_of(run_host_with(all_variants, {"--list-devices", "--json"}));
    REQUIRE(widest != widest_first.end());
    CHECK(listing["devices"].at(0)["plugin"] == *widest);
}

TEST_CASE("cpu-baseline gives llama.cpp's tokens and probabilities") {
    check_generation("cpu-baseline");
}

TEST_CASE("cpu-avx2 gives llama.cpp's tokens and probabilities") {
    check_generation("cpu-avx2");
}

TEST_CASE("cpu-avx512 gives llama.cpp's tokens and probabilities") {
    check_generation("cpu-avx512");
}

TEST_CASE("cpu-avxvnni gives llama.cpp's tokens and probabilities") {
    check_generation("cpu-avxvnni");
}

TEST_CASE("cpu-amx gives llama.cpp's tokens and probabilities") {
    check_generation("cpu-amx");
}

TEST_CASE("emulated-avxvnni gives llama.cpp's tokens and probabilities") {
    check_generation("emulated-avxvnni");
}

TEST_CASE("emulated-portable gives llama.cpp's tokens and probabilities") {
    check_generation("emulated-portable");
}

TEST_CASE("cpu-amx gives the baseline's perplexity, on any number of threads") {
    check_long_prompt("cpu-amx");
}

TEST_CASE("emulated-amx gives the baseline's perplexity, on any number of threads") {
    check_long_prompt("emulated-amx");
}

TEST_CASE("cpu-baseline passes every case of check-plugin") {
    check_conformance("cpu-baseline");
}

TEST_CASE("cpu-avx2 passes every case of check-plugin") {
    check_conformance("cpu-avx2");
}

TEST_CASE("cpu-avx512 passes every case of check-plugin") {
    check_conformance("cpu-avx512");
}

TEST_CASE("cpu-avxvnni passes every case of check-plugin") {
    check_conformance("cpu-avxvnni");
}

TEST_CASE("cpu-amx passes every case of check-plugin") {
    check_conformance("cpu-amx");
}

TEST_CASE("emulated-avxvnni passes every case of check-plugin") {
    check_conformance("emulated-avxvnni");
}

TEST_CASE("emulated-amx passes every case of check-plugin") {
    check_conformance("emulated-amx");
}

TEST_CASE("emulated-portable passes every case of check-plugin") {
    check_conformance("emulated-portable");
}

TEST_CASE("the plainest x86-64 processor generates with the baseline") {
    check_emulated("qemu64", "cpu-baseline",
                   {{"cpu-avx2", "lacks avx, avx2"}, {"cpu-avx512", "avx512f"}});
}

TEST_CASE("Nehalem generates with the baseline") {
    check_emulated("Nehalem", "cpu-baseline",
                   {{"cpu-avx2", "lacks avx, avx2"}, {"cpu-avx512", "avx512f"}});
}

TEST_CASE("Sandy Bridge generates with the baseline") {
    check_emulated("SandyBridge", "cpu-baseline",
                   {{"cpu-avx2", "lacks avx2"}, {"cpu-avx512", "avx512f"}});
}

TEST_CASE("Haswell generates with AVX2") {
    check_emulated("Haswell", "cpu-avx2", {{"cpu-avx512", "lacks avx512f"}});
}

TEST_CASE("Haswell without XSAVE generates with the baseline") {
    check_emulated(
        "Haswell,-xsave", "cpu-baseline",
        {{"cpu-avx2", "not enabled the registers for avx"}, {"cpu-avx512", "lacks avx512f"}});
}

// The linker keeps one copy of an inline function, and might give this one to the baseline code.
TEST_CASE("kernels share no function with other code, and have no initializer") {
    SKIP_ON_WINDOWS("it reads ELF files");
    SKIP_UNLESS(!is_sanitized, "sanitizers add an initializer to every object file");
    for (const std::string variant : {"avx2", "avxvnni", "avx512", "amx"}) {
        Words command = {"nm", "--demangle", "--defined-only"};
        std::istringstream objects(
            read_file(build_path("test/plugins/cpu/" + variant + "-objects.txt")));
        for (std::string object; std::getline(objects, object);) {
            command.push_back(object);
        }
        const RunResult symbols = run_program(command);
        REQUIRE(symbols.status == 0);

        const std::string own_namespace = "backplane::cpu::" + variant + "::";
        CHECK_THAT(symbols.out, has_text(own_namespace));
        std::istringstream lines(symbols.out);
        for (std::string line; std::getline(lines, line);) {
            CHECK_THAT(line, !has_text("_GLOBAL__sub_I"));
            CHECK_THAT(line, has_text(own_namespace) || !(has_text(" T ") || has_text(" W ")));
        }
    }
}
