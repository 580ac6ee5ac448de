// The shaders at work on Mesa's software rasterizer, under the validation layers.
#include "registry.hpp"
#include "trial.hpp"
#include "vulkan_machine.hpp"

using namespace backplane;
using namespace backplane::test;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

const fs::path lavapipe = BACKPLANE_LAVAPIPE;

// Lavapipe takes seconds to compile each case's shaders. These have a product, attention and a
// choice of tokens, whose lanes all work together, in steps of every size.
const Words sample_of_cases = {"matmul q8_0 160 x 37", "attention sinks", "top_k 5 of 172",
                               "sample of 32003, tied"};
const Words all_cases = {""};

struct Lavapipe : VulkanMachine {
    Lavapipe() {
        use_drivers(lavapipe);
        environment["VK_INSTANCE_LAYERS"] = "VK_LAYER_KHRONOS_validation";
        environment["VK_LOADER_DEBUG"] = "layer";
        use_subgroup_width(8);
    }

    // Tests share what Mesa has compiled, since compiling takes most of their time.
    void use_subgroup_width(int width) {
        environment["LP_NATIVE_VECTOR_WIDTH"] = std::to_string(32 * width);
        environment["MESA_SHADER_CACHE_DIR"] =
            build_path("test/mesa-cache-" + std::to_string(width));
    }

    // The loader goes on without a layer that it cannot find, so its word is needed too.
    static json validated(const RunResult &result) {
        REQUIRE_THAT(result.err, has_text("Insert instance layer") &&
                                     has_text("libVkLayer_khronos_validation"));
        REQUIRE_THAT(result.out, !has_text("Validation "));
        INFO(result.out);
        return output_of(result);
    }

    // The loader tells of its layer only in the first run, since one case requires silence.
    void check_conformance(const Words &filters) const {
        RunOptions options{.environment = environment};
        const auto check = [&](const std::string &filter) {
            return run_host({"check-plugin", plugin_path("vulkan"), "--json", "--filter", filter},
                            options);
        };
        validated(check("abi table sizes"));
        options.environment.erase("VK_LOADER_DEBUG");
        for (const std::string &filter : filters) {
            CAPTURE(filter);
            const RunResult result = check(filter);
            REQUIRE_THAT(result.out + result.err, !has_text("Validation "));
            INFO(result.out);
            const json report = output_of(result);
            CHECK(report["passed"] == report["cases"].size());
        }
    }

    void check_at_subgroup_width(int width) {
        use_subgroup_width(width);
        REQUIRE(property("subgroup_size") == std::to_string(width));
        check_conformance(BACKPLANE_TEST_FULL ? all_cases : sample_of_cases);
    }

    // Returns the messages of the run.
    std::string check_tokens_are_the_cpus(const Words &flags = {}) const {
        const RunResult result = run(joined({"--device", "vulkan0"}, flags));
        const json output = validated(result);
        CHECK(output["devices"] == json{"vulkan0"});
        CHECK(output["tokens"] == output_of(run({"--device", "none"}))["tokens"]);
        return result.err;
    }

    std::string property(const std::string &key) const {
        return device("vulkan0")["properties"].at(key);
    }
};

} // namespace

#define SKIP_WITHOUT_LAVAPIPE()                                                                    \
    SKIP_UNLESS(!BACKPLANE_IS_SANITIZED, "sanitizers cannot see into lavapipe, and report it");    \
    SKIP_UNLESS(fs::exists(lavapipe) && fs::exists(BACKPLANE_VALIDATION_LAYER),                    \
                "lavapipe or the Vulkan validation layers are not installed")

TEST_CASE_METHOD(Lavapipe, "with lavapipe alone, the default is the CPU") {
    SKIP_WITHOUT_LAVAPIPE();
    CHECK(device("vulkan0")["kind"] == "software");
    CHECK(validated(run())["devices"] == json{"cpu0"});
    CHECK(run({"--device", "gpu"}).status == 1);
}

TEST_CASE_METHOD(Lavapipe, "a driver that is installed twice gives one device") {
    SKIP_WITHOUT_LAVAPIPE();
    fs::copy_file(lavapipe, directory / "copy.json");
    use_drivers(lavapipe.string() + ":" + (directory / "copy.json").string());
    const json devices = listing()["devices"];
    CHECK(std::ranges::count_if(devices, [](const json &entry) {
              return entry["plugin"] == "vulkan" && entry["same_as"].is_null();
          }) == 1);
}

TEST_CASE_METHOD(Lavapipe, "the portable path conforms in subgroups of 4") {
    SKIP_WITHOUT_LAVAPIPE();
    check_at_subgroup_width(4);
}

TEST_CASE_METHOD(Lavapipe, "the portable path conforms in subgroups of 8") {
    SKIP_WITHOUT_LAVAPIPE();
    check_at_subgroup_width(8);
}

TEST_CASE_METHOD(Lavapipe, "the portable path conforms in subgroups of 16") {
    SKIP_WITHOUT_LAVAPIPE();
    check_at_subgroup_width(16);
}

TEST_CASE_METHOD(Lavapipe, "the path of integer dot products conforms") {
    SKIP_WITHOUT_LAVAPIPE();
    environment["BACKPLANE_VULKAN_PATH"] = "dot";
    REQUIRE(property("path") == "dot");
    check_conformance(BACKPLANE_TEST_FULL ? all_cases
                                          : Words{"q8_0 extreme quants", "q4_K extreme quants"});
}

TEST_CASE_METHOD(Lavapipe, "the path of integer dot products conforms with the signed form") {
    SKIP_WITHOUT_LAVAPIPE();
    environment["BACKPLANE_VULKAN_PATH"] = "dot";
    environment["BACKPLANE_VULKAN_DOT_PRODUCT"] = "signed";
    REQUIRE(property("dot_product") == "signed");

    // The first three have quants of a whole byte, and the last has the largest of the others.
    check_conformance(BACKPLANE_TEST_FULL ? all_cases
                                          : Words{"q8_0 extreme quants", "iq4_nl extreme quants",
                                                  "mxfp4 extreme quants", "q6_K extreme quants"});
}

TEST_CASE_METHOD(Lavapipe, "each family of weights conforms") {
    SKIP_WITHOUT_LAVAPIPE();
    check_conformance({"iq1_m tied to embed", "tq1_0 tied to embed", "nvfp4_64 tied to embed",
                       "fp8_32 tied to embed", "iq3_xxs tied to embed"});
}

TEST_CASE_METHOD(Lavapipe, "norms and experts conform when they hand their results over") {
    SKIP_WITHOUT_LAVAPIPE();
    check_conformance({"chain post-norms q8_0, wide", "chain experts q4_0 clamped"});
}

TEST_CASE_METHOD(Lavapipe, "the other kinds of attention, the indexer and the scan conform") {
    SKIP_WITHOUT_LAVAPIPE();
    check_conformance({"encoder_attention head 32, 2 groups of 1, window 7",
                       "latent_attention 3 heads", "attention by blocks, 20 blocks of 4",
                       "attention ahead, head 64", "selective_scan 6 heads in 2"});
}

TEST_CASE_METHOD(Lavapipe, "sampling conforms with masks and adjustments, and a step ahead") {
    SKIP_WITHOUT_LAVAPIPE();
    check_conformance({"sample of 151936", "sample of 7,", "sample beside", "sample a step ahead"});
}

TEST_CASE_METHOD(Lavapipe, "a trained model gives the expected tokens, with no help from the CPU") {
    SKIP_WITHOUT_LAVAPIPE();
    SKIP_WITHOUT_TEST_DATA();
    const Stories stories;
    const json output = validated(host(joined(stories.command(), {"--device", "vulkan0"})));
    CHECK(output["tokens"] == stories.expected["expected_ids"]);
    CHECK(output["devices"] == json{"vulkan0"});
}

TEST_CASE_METHOD(Lavapipe, "a matrix may be larger than the range of a storage buffer") {
    SKIP_WITHOUT_LAVAPIPE();
    environment.erase("VK_LOADER_DEBUG");
    const Registry registry = open_registry();

    // 132 MiB, where lavapipe's range is 128.
    constexpr uint32_t columns = 4096;
    constexpr uint32_t rows = 8448;
    check::Trial trial(choose_devices(registry, "vulkan0").at(0), 0, "large");
    GraphBuilder &g = trial.builder();
    g.output(g.matmul(g.input(columns), trial.matrix(BP_TYPE_F32, columns, rows)));
    trial.compile({.max_tokens = 1});
    check::Sequence sequence;
    trial.run(trial.step({{&sequence, 1}}));
    CHECK(trial.finish() <= 1);
}

TEST_CASE_METHOD(Lavapipe, "matrices that are cut into pieces give the same results") {
    SKIP_WITHOUT_LAVAPIPE();
    environment["BACKPLANE_VULKAN_LARGEST_BUFFER"] = "1"; // so each piece is as small as can be
    check_tokens_are_the_cpus();
    check_conformance({"matmul q8_0 tied to embed"});
}

TEST_CASE_METHOD(Lavapipe, "the pipeline cache is kept, and is never a reason to fail") {
    SKIP_WITHOUT_LAVAPIPE();
    const fs::path folder = directory / "cache/backplane";
    check_tokens_are_the_cpus();
    std::vector<fs::path> files(fs::directory_iterator(folder), {});
    std::erase(files, folder / "probes");
    REQUIRE(files.size() == 1);

    const std::string damaged = read_file(files[0]) + "damage";
    write_file(files[0], damaged);
    check_tokens_are_the_cpus();
    CHECK(read_file(files[0]) != damaged);

    // Unlike a lack of permission, a file in the folder's place stops root too.
    fs::remove_all(folder);
    write_file(folder, "");
    CHECK_THAT(check_tokens_are_the_cpus(), !has_text("warning: vulkan"));
}

TEST_CASE_METHOD(Lavapipe, "a profile times the device's phases") {
    SKIP_WITHOUT_LAVAPIPE();
    const fs::path trace = directory / "trace.json";
    CHECK_THAT(check_tokens_are_the_cpus({"--profile=" + trace.string()}),
               has_text("Generation: steps 7") && !has_text("vulkan0  not measured"));
    const json events = json::parse(read_file(trace)).at("traceEvents");
    CHECK(std::ranges::count_if(events, [](const json &event) {
              return event["name"] == "rope + attention";
          }) == 8 * 4);
}
