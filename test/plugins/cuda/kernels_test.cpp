// The kernels at work on an emulated card: all of their code but that for Hopper.
#include "mock_machine.hpp"

using namespace backplane::test;
using nlohmann::json;

namespace {

const Path emulator = build_path("test/lib/emulated-cuda/libcuda.so.1");

struct EmulatedMachine : MockMachine {
    EmulatedMachine() {
        find_first(emulator);
        mock("CAPABILITY", "80");
        environment.erase("BACKPLANE_PLUGINS_VERIFY");
        environment["BACKPLANE_CUDA_SHARED_MEMORY"] = "65536";
    }

    void check_conformance(const std::string &filter) const {
        CAPTURE(filter);
        const RunResult result =
            run_host({"check-plugin", plugin_path("cuda"), "--json", "--filter", filter},
                     {.environment = environment});
        INFO(result.out);
        const json report = output_of(result);
        CHECK(report["passed"] == report["cases"].size());
    }
};

} // namespace

#define SKIP_WITHOUT_EMULATOR()                                                                    \
    SKIP_UNLESS(std::filesystem::exists(emulator) && __builtin_cpu_supports("avx2"),               \
                "the emulated card needs Boost.Context, AVX2 and a build without sanitizers")

TEST_CASE_METHOD(EmulatedMachine, "the kernels conform on an emulated card") {
    SKIP_WITHOUT_EMULATOR();
    const Words sample = {"tied to embed",
                          "chain",
                          "expert_sum mxfp4",
                          "attention q8_0 head",
                          "head 512, 1 groups of 3",
                          "long context",
                          "delta_rule",
                          "top_k",
                          "range"};
    for (const std::string &filter : BACKPLANE_TEST_FULL ? Words{""} : sample) {
        check_conformance(filter);
    }
}

TEST_CASE_METHOD(EmulatedMachine, "a trained model gives the expected tokens on emulated cards") {
    SKIP_WITHOUT_EMULATOR();
    SKIP_WITHOUT_TEST_DATA();
    const int cards = GENERATE(1, 2);
    mock("CARDS", std::to_string(cards));
    const Stories stories;
    const json output = output_of(host(stories.command()));
    CHECK(output["tokens"] == stories.expected["expected_ids"]);
    CHECK(output["devices"] == (cards == 1 ? json{"cuda0"} : json{"cuda0", "cuda1"}));
}
