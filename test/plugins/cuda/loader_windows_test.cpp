// Finding nvcuda.dll. No test may put it in the system's directory, so cuda.search_path stands in.
#include "mock_machine.hpp"

using namespace backplane::test;
using nlohmann::json;

namespace {

struct WindowsLoader : MockMachine {
    json verdict() const { return output_of(host({"--list-devices", "--json"}))["plugins"].back(); }

    std::string &search_path = environment["BACKPLANE_CUDA_SEARCH_PATH"];
};

} // namespace

TEST_CASE_METHOD(WindowsLoader, "the card of nvcuda.dll is listed") {
    const Path driver = install("driver");
    search_path = ";" + (directory / "nowhere").string() + ";" + driver.parent_path().string();
    const std::vector<json> found = cards();
    REQUIRE(found.size() == 1);
    CHECK(found[0]["id"] == "cuda0");
    CHECK(found[0]["description"] == "Mock A");
    CHECK(found[0]["properties"]["driver_library"] == driver.string());
    CHECK(found[0]["properties"]["kernels"] == "native");
}

TEST_CASE_METHOD(WindowsLoader, "no driver comes from the working directory or the PATH") {
    const Path folder = install("here").parent_path();
    search_path = ";";
    environment["PATH"] = folder;
    const RunResult listing = run_host_with(
        plugins, {"--list-devices"}, {.environment = environment, .working_directory = folder});
    CHECK_THAT(listing.out,
               has_text("the system has no nvcuda.dll") && has_text("NVIDIA's driver"));
    CHECK_FALSE(std::filesystem::exists(log));

    const RunResult result = run({"--json"});
    CHECK(output_of(result)["devices"] == json{"cpu0"});
    CHECK_THAT(result.err, !has_text("warning"));
}

TEST_CASE_METHOD(WindowsLoader, "cuda.driver names a file or its directory, and nothing else") {
    const Path driver = install("named");
    for (const Path &name : {driver, driver.parent_path()}) {
        environment["BACKPLANE_CUDA_DRIVER"] = name;
        CHECK(cards().at(0)["properties"]["driver_library"] == driver.string());
    }
    for (const std::string name : {"nvcuda.dll", "compat"}) {
        environment["BACKPLANE_CUDA_DRIVER"] = name;
        CHECK(verdict()["reason"] == "the setting cuda.driver is '" + name + "'");
    }
}

TEST_CASE_METHOD(WindowsLoader, "a driver that is damaged or does not start is explained") {
    mock("FAIL", "cuInit=100");
    CHECK_THAT(verdict()["reason"], has_text("nvcuda.dll does not start: the driver sees no card"));

    search_path = install("damaged", "no DLL").parent_path();
    CHECK_THAT(verdict()["reason"], has_text("cannot be loaded: ") && has_text("(Windows error "));
    CHECK(devices_used() == json{"cpu0"});
}
