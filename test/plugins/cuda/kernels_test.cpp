// The kernels at work on an emulated card: all of their code but that for Hopper.
#include "mock_machine.hpp"

using namespace backplane;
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

// Multiplies one matrix of each layer by `factor` and divides another by it, which changes nothing.
Model rescaled(const std::string &multiplied, const std::string &divided, float factor) {
    Model model = tiny_model();
    for (Tensor &tensor : model.tensors) {
        const float own = tensor.name.ends_with(multiplied + ".weight") ? factor
                          : tensor.name.ends_with(divided + ".weight")  ? 1 / factor
                                                                        : 1;
        tensor.mapping = nullptr;
        tensor.read = [own, read = tensor.read](uint64_t offset, std::span<std::byte> bytes) {
            read(offset, bytes);
            for (float &weight :
                 std::span(reinterpret_cast<float *>(bytes.data()), bytes.size() / sizeof(float))) {
                weight *= own;
            }
        };
    }
    return model;
}

// Steps of these lengths take the kernels for one token, for a few and for many.
const Words prompts = {"", "once upon", "once upon a time there was a dog who liked to run"};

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
                          "sample a step",
                          "sample beside",
                          "range"};
    for (const std::string &filter : BACKPLANE_TEST_FULL ? Words{""} : sample) {
        check_conformance(filter);
    }
}

TEST_CASE_METHOD(EmulatedMachine, "the kernels of encoders and of the newer families conform") {
    SKIP_WITHOUT_EMULATOR();
    check_conformance(GENERATE("model bert", "attention ahead", "by groups", "causal_convolution",
                               "matmul q4_K with updates", "choose_blocks 16 blocks",
                               "by blocks, 1 blocks", "by blocks, 20 blocks"));
}

TEST_CASE_METHOD(EmulatedMachine, "a card with FP8 tensor cores conforms") {
    SKIP_WITHOUT_EMULATOR();
    mock("CAPABILITY", "89");
    check_conformance("FP8 activations");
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

TEST_CASE_METHOD(EmulatedMachine, "activations beyond the range of f16 change no result") {
    SKIP_WITHOUT_EMULATOR();
    const Words flags = {"-p",    GENERATE(from_range(prompts)), "-n", "3", "--logprobs", "3",
                         "--json"};
    write_gguf(tiny_model(), model);
    const json expected = output_of(run(joined(flags, {"--device", "none"})));

    write_gguf(rescaled("ffn_up", "ffn_down", GENERATE(0x1p17F, 0x1p-17F)), model);
    const json output = output_of(run(flags));
    REQUIRE(output["devices"] == json{"cuda0"});
    REQUIRE(output["tokens"] == expected["tokens"]);
    for (size_t step = 0; step < expected["logprobs"].size(); ++step) {
        for (size_t rank = 0; rank < 3; ++rank) {
            const double exact = expected["logprobs"][step][rank]["logprob"];
            CHECK(std::abs(output["logprobs"][step][rank]["logprob"].get<double>() - exact) < 0.02);
        }
    }
}

TEST_CASE_METHOD(EmulatedMachine,
                 "values too large for the cache are an error, and never clamped") {
    SKIP_WITHOUT_EMULATOR();
    write_gguf(rescaled("attn_v", "attn_output", 0x1p20F), model);
    const std::string type = GENERATE("f16", "q8_0");
    const RunResult result = run({"-p", GENERATE(from_range(prompts)), "-ctk", type, "-ctv", type});
    CHECK(result.status == 1);
    CHECK_THAT(result.err, has_text("not a number"));
}

// On compute capability 12.0 such a call reserves gigabytes that no estimate knows of.
TEST_CASE("no kernel calls into the driver") {
    const Path newest = build_path("test/lib/attention_prefill.sm_120.cubin");
    SKIP_UNLESS(std::filesystem::exists(newest),
                "this toolkit does not know compute capability 12.0");
    const std::string code = read_file(newest);
    REQUIRE(code.find("attention_prefill_128") != std::string::npos);
    CHECK(code.find("__cuda_syscall") == std::string::npos);
    CHECK(read_file(plugin_path("cuda")).find("__cuda_syscall") == std::string::npos);
}
