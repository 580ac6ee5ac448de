// The OpenCL example at work on PoCL, which runs kernels on the CPU.
#include "host_runs.hpp"
#include "tiny_model.hpp"

using namespace backplane::test;
using nlohmann::json;

namespace {

const Path opencl_plugin = build_path("examples/opencl.so");
const Path pocl_manifest = "/etc/OpenCL/vendors/pocl.icd";

// Tests share what PoCL has compiled, since compiling takes most of their time.
const RunOptions on_pocl = {
    .environment = {{"OCL_ICD_VENDORS", pocl_manifest.string()},
                    {"POCL_CACHE_DIR", build_path("test/pocl-cache").string()}}};

} // namespace

#define SKIP_WITHOUT_POCL()                                                                        \
    SKIP_UNLESS(!BACKPLANE_IS_SANITIZED, "sanitizers cannot see into PoCL, and report it");        \
    SKIP_UNLESS(std::filesystem::exists(pocl_manifest) && std::filesystem::exists(opencl_plugin),  \
                "PoCL or the OpenCL headers are not installed")

TEST_CASE("the OpenCL example passes every case that it supports") {
    SKIP_WITHOUT_POCL();
    const RunResult result = run_host({"check-plugin", opencl_plugin, "--json"}, on_pocl);
    const json report = json::parse(result.out);
    for (const json &one : report["cases"]) {
        INFO(one);
        CHECK(one["status"] != "failed");
    }
    CHECK(report["passed"] > 250);
    CHECK(result.status == 0);
}

TEST_CASE("the OpenCL example runs a whole Llama, with no help from the CPU") {
    SKIP_WITHOUT_POCL();
    const TemporaryDirectory directory;
    write_gguf(tiny_model(), directory / "model.gguf");
    const Words plugins = {plugin_path("cpu-baseline"), opencl_plugin};
    const Words run = {"run", "-m", directory / "model.gguf", "-p", "once", "-n", "8", "--json"};
    for (const Words &sampling : {Words{"--temp", "0"}, {"--temp", "1", "-s", "7"}}) {
        const Words command = joined(run, sampling);
        const json result =
            output_of(run_host_with(plugins, joined(command, {"--device", "opencl0"}), on_pocl));
        CHECK(result["devices"] == json{"opencl0"});
        CHECK(result["tokens"] ==
              output_of(run_host_with(plugins, joined(command, {"--device", "none"})))["tokens"]);
    }
}

TEST_CASE("the OpenCL example says what to install where there is no driver") {
    SKIP_WITHOUT_POCL();
    const TemporaryDirectory no_drivers;
    const RunResult result =
        run_host({"check-plugin", opencl_plugin},
                 {.environment = {{"OCL_ICD_VENDORS", no_drivers.path().string()}}});
    CHECK(result.status == 1);
    CHECK_THAT(result.err, has_text("OpenCL has no device; install the OpenCL driver"));
}
