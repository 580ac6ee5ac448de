// Builds against several toolkits, side by side. They are the real plugin but for the version.
#include "mock_machine.hpp"

using namespace backplane::test;
using nlohmann::json;

namespace {

struct Builds : MockMachine {
    Builds() {
        plugins.pop_back();
        for (const char *build : {"cuda.12.so", "cuda.13.so", "cuda.local.so"}) {
            plugins.push_back(build_path("test/lib") / native_name(build));
        }
    }

    // Nothing, if there is no card.
    std::string toolkit_in_use() const {
        const std::vector<json> found = cards();
        REQUIRE(found.size() <= 1);
        return found.empty() ? "" : found[0]["properties"]["toolkit"];
    }
};

} // namespace

TEST_CASE_METHOD(Builds, "cuda.runtime picks among the builds that the driver can run") {
    const auto [driver, setting, toolkit] = GENERATE(table<std::string, std::string, std::string>({
        {"13000", "auto", "13.0"},
        {"12080", "auto", "12.8"},
        {"11080", "auto", ""},
        {"13000", "12", "12.8"},
        {"13000", "12.4", "12.4"},
        {"13000", "13", "13.0"},
        {"12080", "13", ""},
        {"13000", "1", ""},
        {"13000", "local", "12.4"},
        {"12080", "local", "12.4"},
    }));
    CAPTURE(driver, setting);
    mock("VERSION", driver);
    environment["BACKPLANE_CUDA_RUNTIME"] = setting;
    CHECK(toolkit_in_use() == toolkit);

    // The builds that step back are worth a warning only if none is left.
    const RunResult result = run({"--json"});
    CHECK(output_of(result)["devices"] == json{toolkit.empty() ? "cpu0" : "cuda0"});
    CHECK((result.err.find("going without CUDA") != std::string::npos) == toolkit.empty());
}

TEST_CASE_METHOD(Builds, "the listing says which build was chosen, and why not the others") {
    mock("VERSION", "12080");
    CHECK_THAT(host({"--list-devices"}).out,
               has_text("the build for CUDA 12.8, the newest that") && !has_text("CUDA 13.0"));
    CHECK_THAT(host({"--list-devices", "--verbose", "--set", "plugins.verify=false"}).out,
               has_text("needs a driver for CUDA 13.0") &&
                   has_text(native_name("cuda.12.so has the same name, and ranks higher")));

    environment["BACKPLANE_CUDA_RUNTIME"] = "newest";
    const RunResult refusal = run({"--device", "cuda"});
    CHECK(refusal.status == 1);
    CHECK_THAT(refusal.err, has_text("cuda.runtime is 'newest'; give auto, local, or a version"));
}

TEST_CASE_METHOD(Builds, "a site's file picks the build, and a user's overrides it") {
    mock("VERSION", "13000");
    environment["BACKPLANE_SITE_CONFIG"] = directory / "site.toml";
    environment[settings_variable] = directory / "home";
    write_file(directory / "site.toml", "[cuda]\nruntime = \"local\"\n");
    CHECK(toolkit_in_use() == "12.4");
    write_file(directory / "home/backplane/config.toml", "cuda.runtime = 12\n");
    CHECK(toolkit_in_use() == "12.8");
}
