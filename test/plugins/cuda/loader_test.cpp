// Finding a driver and its cards, and saying why when that fails.
#include <dlfcn.h>

#include "cuda/diagnosis.hpp"
#include "mock_machine.hpp"
#include "registry.hpp"

using namespace backplane;
using namespace backplane::test;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

struct Loader : MockMachine {
    void check_driver(const fs::path &library, const std::string &choice) const {
        const json properties = cards().at(0)["properties"];
        CHECK(properties["driver_library"] == fs::canonical(library).string());
        CHECK(properties["driver_choice"] == choice);
    }

    // The listing has the reason and the hint, a run warns and goes on with the CPU, and a run that
    // asks for the card fails.
    void check_unusable(const Words &reason_parts, const std::string &hint) const {
        const json listing = output_of(host({"--list-devices", "--json"}));
        REQUIRE(listing["devices"].size() == 1);
        const json &verdict = listing["plugins"].back();
        REQUIRE(verdict["name"] == "cuda");
        const std::string reason = verdict["reason"];
        for (const std::string &part : reason_parts) {
            CHECK_THAT(reason, has_text(part));
        }
        CHECK_THAT(verdict["hint"], has_text(hint));

        const RunResult fallback = run({"--json"});
        CHECK(output_of(fallback)["devices"] == json{"cpu0"});
        CHECK_THAT(fallback.err, has_text("warning: cuda: going without CUDA: " + reason));
        check_gpu_is_refused(reason);
    }

    void check_gpu_is_refused(const std::string &reason) const {
        for (const char *device : {"cuda0", "gpu"}) {
            const RunResult refusal = run({"--device", device});
            CHECK(refusal.status == 1);
            CHECK(refusal.out.empty());
            CHECK_THAT(refusal.err.substr(refusal.err.find("error: ")), has_text(reason));
        }
    }
};

bool machine_has_driver() {
    return run_program({"true"}, {.environment = {{"LD_PRELOAD", "libcuda.so.1"}}}).err.empty();
}

Registry register_in_this_process() {
    Settings settings;
    settings.assign("cuda.driver=" + mock_driver.string());
    return Registry(settings, {.files = {plugin_path("cuda")}, .scan_directories = false});
}

} // namespace

TEST_CASE("the plugin needs no CUDA library in order to load") {
    const RunResult result = run_program({"readelf", "--dynamic", plugin_path("cuda")});
    REQUIRE_THAT(result.out, has_text("[libc.so"));
    CHECK_THAT(result.out, !has_text("[libcu") && !has_text("[libnv"));
}

TEST_CASE_METHOD(Loader, "a machine without a driver runs on the CPU, with no warning") {
    SKIP_UNLESS(!machine_has_driver(), "this machine has an NVIDIA driver");
    fs::copy_file(mock_driver, directory / "libcuda.so"); // never looked for by this name
    environment["LD_LIBRARY_PATH"] = directory.path();

    const RunResult result = run({"--json"});
    CHECK(output_of(result)["devices"] == json{"cpu0"});
    CHECK_THAT(result.err, !has_text("warning"));
    CHECK_THAT(host({"--list-devices"}).out, has_text("No driver or device for: cuda"));
    CHECK_THAT(host({"--list-devices", "--verbose"}).out, has_text("there is no driver"));
    check_gpu_is_refused("there is no driver");
}

TEST_CASE_METHOD(Loader, "a run on the CPU alone never opens the driver") {
    CHECK(devices_used({"--device", "none"}) == json{"cpu0"});
    CHECK_FALSE(fs::exists(log));
    CHECK(devices_used() == json{"cuda0"});
    CHECK(fs::exists(log));
}

TEST_CASE_METHOD(Loader, "the toolkit's stub is named, with its path") {
    const fs::path stub = BACKPLANE_CUDA_STUB;
    SKIP_UNLESS(fs::exists(stub), "this toolkit has no stub of the driver");
    fs::create_symlink(stub, directory / "libcuda.so.1");
    find_first(directory / "libcuda.so.1");
    check_unusable({"stub", directory / "libcuda.so.1", fs::canonical(stub)}, "library path");
}

TEST_CASE_METHOD(Loader, "a driver that does not start is explained") {
    const auto [code, reason, hint] = GENERATE(table<std::string, std::string, std::string>({
        {"34", "stub", "library path"},
        {"100", "sees no card", "CUDA_VISIBLE_DEVICES"},
        {"802", "not ready", "nvidia-fabricmanager"},
        {"803", "different versions", "reboot"},
        {"999", "suspend", "nvidia_uvm"},
        {"987", "answered with", "kernel's log"},
    }));
    mock("FAIL", "cuInit=" + code);
    check_unusable({mock_driver, reason, "error " + code}, hint);
}

TEST_CASE_METHOD(Loader, "a compat library that hides the driver is named") {
    const std::string code = GENERATE("803", "804");
    const fs::path library = install("compat");
    find_first(library);
    mock("FAIL", "cuInit=" + code);
    check_unusable({library, "error " + code}, "compat library hides");
}

TEST_CASE_METHOD(Loader, "when one library fails the next is tried, and each is reported") {
    const fs::path first = install("first");
    const fs::path second = install("second");
    find_first(first);
    environment["BACKPLANE_CUDA_SEARCH_PATH"] = ":/no/such/folder:" + second.parent_path().string();
    mock("FAIL", "cuInit=100");
    check_unusable({first, second}, "CUDA_VISIBLE_DEVICES");

    mock("FAIL_IN", "/first/");
    CHECK(cards().at(0)["properties"]["driver_library"] == fs::canonical(second).string());
    CHECK_THAT(host({"--list-devices", "--verbose"}).err,
               has_text(first.string() + " does not start"));
}

TEST_CASE_METHOD(Loader, "cuda.driver names the only library to try") {
    const fs::path chosen = install("chosen");
    environment["BACKPLANE_CUDA_DRIVER"] = chosen;
    CHECK(cards().at(0)["properties"]["driver_library"] == fs::canonical(chosen).string());

    write_file(chosen, "not a library");
    check_unusable({chosen, "cannot be loaded"}, "cuda.driver");
    fs::remove(chosen);
    check_unusable({chosen, "which cuda.driver names"}, "auto");

    environment["BACKPLANE_CUDA_DRIVER"] = "auto";
    CHECK(cards().size() == 1);
}

TEST_CASE_METHOD(Loader, "cuda.driver may name a directory, and nothing that is not a path") {
    const fs::path chosen = install("chosen");
    environment["BACKPLANE_CUDA_DRIVER"] = chosen.parent_path();
    check_driver(chosen, "named by cuda.driver");
    environment["BACKPLANE_CUDA_DRIVER"] = "sytem";
    check_unusable({"cuda.driver is 'sytem'"}, "`system`");
}

TEST_CASE_METHOD(Loader, "auto turns to a compat package only where the system's is too old") {
    install("cuda-12.8/compat");
    const fs::path compat = install("cuda-13.0/compat");
    environment["BACKPLANE_CUDA_COMPAT_PATH"] = directory / "cuda*/compat";
    check_driver(mock_driver, "system, which `auto` prefers");

    SECTION("too old") {
        mock("VERSION", "11040");
        check_driver(compat, "compat, since the system's supports only CUDA 11.4");
        mock("FAIL", "cuInit=804");
        check_unusable({"supports CUDA 11.4", compat, "error 804"}, "update");
    }
    SECTION("failing for another reason") {
        mock("FAIL", "cuInit=999");
        mock("FAIL_IN", mock_driver);
        check_unusable({"error 999"}, "nvidia_uvm");
    }
}

TEST_CASE_METHOD(Loader, "system and compat each take their own library and no other") {
    environment["BACKPLANE_CUDA_DRIVER"] = "compat";
    check_unusable({"no forward-compatibility package"}, "cuda.compat_path");

    const fs::path compat = install("compat");
    environment["BACKPLANE_CUDA_COMPAT_PATH"] = compat.parent_path();
    check_driver(compat, "compat, as cuda.driver asks");

    environment["BACKPLANE_CUDA_DRIVER"] = "system";
    check_driver(mock_driver, "system, as cuda.driver asks");
    mock("VERSION", "11040");
    check_unusable({"supports CUDA 11.4"}, "update");
}

TEST_CASE_METHOD(Loader, "the system's driver is found behind a compat library that hides it") {
    const fs::path compat = install("compat");
    find_first(compat);
    check_driver(compat, "compat, since it is on the library path and no other starts");

    environment["BACKPLANE_CUDA_SEARCH_PATH"] = mock_driver.parent_path();
    check_driver(mock_driver, "system, which `auto` prefers");
    environment["BACKPLANE_CUDA_DRIVER"] = "compat";
    check_driver(compat, "compat, as cuda.driver asks");
}

TEST_CASE_METHOD(Loader, "a driver off the library path gets the PTX compiler beside it") {
    const fs::path compiler = directory / "chosen/libnvidia-ptxjitcompiler.so.1";
    environment["BACKPLANE_CUDA_DRIVER"] = install("chosen");
    fs::copy_file(mock_driver, compiler);
    environment["LD_DEBUG"] = "files";
    CHECK_THAT(host({"--list-devices"}).err, has_text("calling init: " + compiler.string()));
}

TEST_CASE_METHOD(Loader, "a site's file chooses the driver, and a user's overrides it") {
    const fs::path compat = install("compat");
    write_file(directory / "site.toml", "[cuda]\ndriver = 'compat'\n");
    environment["BACKPLANE_CUDA_COMPAT_PATH"] = compat.parent_path();
    environment["BACKPLANE_SITE_CONFIG"] = directory / "site.toml";
    environment["XDG_CONFIG_HOME"] = directory / "user";
    check_driver(compat, "compat, as cuda.driver asks");

    REQUIRE(host({"config", "set", "cuda.driver", "system"}).status == 0);
    check_driver(mock_driver, "system, as cuda.driver asks");
    CHECK_THAT(host({"--list-devices", "--set", "cuda.portabel=true"}).err,
               has_text("did you mean cuda.portable?"));
}

TEST_CASE("an old driver is told the release that the toolkit needs") {
    CHECK_THAT(cuda::diagnose_old_driver("it", 12020, 13010).text(),
               has_text("supports CUDA 12.2") && has_text("CUDA 13.0 (release 580)") &&
                   has_text("a build made with CUDA 12"));
    CHECK_THAT(cuda::diagnose_old_driver("it", 11080, 12080).text(),
               has_text("supports CUDA 11.8") && has_text("CUDA 12.0 (release 525)"));
}

TEST_CASE_METHOD(Loader, "an old driver is named beside the one that is needed") {
    const std::string major = std::to_string(BACKPLANE_CUDA_MAJOR);
    mock("VERSION", major + "000");
    CHECK(devices_used() == json{"cuda0"});
    mock("VERSION", "11040");
    check_unusable({"supports CUDA 11.4", "a driver for CUDA " + major + ".0"}, "update");
}

TEST_CASE_METHOD(Loader, "a function that the driver lacks is named") {
    std::string bytes = read_file(mock_driver);
    bytes.at(bytes.find("cuGraphLaunch")) = 'x'; // the first is that of the dynamic symbols
    find_first(install("incomplete", bytes));
    check_unusable({"lacks the function cuGraphLaunch"}, "update");
}

TEST_CASE_METHOD(Loader, "a card that cannot run the kernels is found out before a model loads") {
    const auto [failure, reason, hint] = GENERATE(table<std::string, std::string, std::string>({
        {"cuModuleLoadData=209", "no kernels", "BACKPLANE_CUDA_ARCHITECTURES"},
        {"cuModuleLoadData=221", "PTX compiler is missing", "libnvidia-ptxjitcompiler"},
        {"cuModuleLoadData=222", "PTX needs one for CUDA", "update"},
        {"cuModuleLoadData=223", "switched off", "CUDA_DISABLE_PTX_JIT"},
        {"cuDevicePrimaryCtxRetain=46", "another process", "--compute-mode"},
    }));
    mock("CAPABILITY", "61");
    mock("FAIL", failure);
    check_unusable({"card 0 (Mock A, compute capability 6.1)", reason}, hint);
    CHECK_THAT(read_file(log), has_text("leftovers: 0"));
}

TEST_CASE_METHOD(Loader, "a driver that counts no card says so") {
    mock("CARDS", "0");
    check_unusable({"sees no card"}, "CUDA_VISIBLE_DEVICES");
}

TEST_CASE_METHOD(Loader, "a card without machine code of its own runs the PTX") {
    CHECK(cards().at(0)["properties"]["kernels"] == "native");
    mock("FAIL", "cuModuleLoadData=209");
    mock("FAIL_TIMES", "1");
    CHECK(cards().at(0)["properties"]["kernels"] == "portable");
}

TEST_CASE_METHOD(Loader, "a bad card does not hide a good one") {
    mock("CARDS", "2");
    mock("FAIL", GENERATE("cuDeviceGet=999", "cuModuleLoadData=209", "cuMemGetInfo=2"));
    mock("FAIL_CARD", "0");
    REQUIRE(cards().size() == 1);
    CHECK(cards().at(0)["description"] == "Mock B");

    const RunResult result = run({"--json"});
    CHECK(output_of(result)["devices"] == json{"cuda0"});
    CHECK_THAT(result.err, has_text("warning: cuda: card 0"));
}

TEST_CASE_METHOD(Loader, "settings reach the card") {
    environment["BACKPLANE_CUDA_PORTABLE"] = "true";
    environment["BACKPLANE_CUDA_SHARED_MEMORY"] = "65536";
    CHECK(cards().at(0)["properties"]["kernels"] == "portable");
    CHECK_THAT(read_file(log), has_text("shared memory: 65536\n"));
}

TEST_CASE_METHOD(Loader, "a bad setting is named, with what it takes") {
    SECTION("not a boolean") {
        environment["BACKPLANE_CUDA_PORTABLE"] = "maybe";
        check_unusable({"cuda.portable is 'maybe'"}, "true or false");
    }
    SECTION("not a size that works") {
        const std::string value = GENERATE("65535", "99000k", "-1", "4294967296");
        environment["BACKPLANE_CUDA_SHARED_MEMORY"] = value;
        check_unusable({"cuda.shared_memory is '" + value + "'"}, "from 65536");
    }
}

TEST_CASE_METHOD(Loader, "the listing is a full device query") {
    const fs::path release = directory / "libcuda.so.590.44.01";
    fs::copy_file(mock_driver, release);
    fs::create_symlink(release, directory / "libcuda.so.1");
    find_first(release);
    mock("VERSION", "14010");
    mock("CARDS", "2");

    const json card = cards().at(1);
    CHECK(card["id"] == "cuda1");
    CHECK(card["kind"] == "gpu");
    CHECK(card["rank"] >= 200);
    CHECK(card["default"] == true);
    CHECK(card["memory_total"] == uint64_t{8} << 30);
    CHECK(card["memory_free"] == uint64_t{8} << 30);
    const std::map<std::string, std::string> expected = {
        {"driver_version", "590.44.01 (CUDA 14.1)"},
        {"driver_library", fs::canonical(release)},
        {"pci_address", "0000:3c:00.0"},
        {"uuid", "GPU-b0b1b2b3-b4b5-b6b7-b8b9-babbbcbdbebf"},
        {"compute_capability", "9.0"},
        {"multiprocessors", "132"},
        {"clock_mhz", "1980"},
        {"memory_bandwidth_gb_s", "3352"},
        {"l2_cache_bytes", "52428800"},
        {"shared_memory_per_block", "232448"},
        {"max_block", "1024 x 1024 x 64"},
        {"max_grid", "2147483647 x 65535 x 65535"}};
    const std::string verbose = host({"--list-devices", "--verbose"}).out;
    for (const auto &[key, value] : expected) {
        CHECK(card["properties"].at(key) == value);
        CHECK_THAT(verbose, has_text(key + ": " + value));
    }

    mock("INTEGRATED", "1");
    CHECK(cards().at(0)["kind"] == "integrated");
}

TEST_CASE_METHOD(Loader, "the process ends cleanly while the driver's threads still run") {
    mock("THREAD", "1");
    for (int turn = 0; turn < 200; ++turn) {
        mock("FAIL", turn % 2 == 0 ? "" : "cuInit=999"); // a plugin that declines is unloaded
        REQUIRE(host({"--list-devices"}).status == 0);
    }
}

TEST_CASE("a failure is not remembered, and shutting down gives everything back") {
    setenv("MOCK_CUDA_FAIL", "cuInit=999", 1);
    CHECK(register_in_this_process().devices().empty());
    unsetenv("MOCK_CUDA_FAIL");

    void *library = dlopen(mock_driver.c_str(), RTLD_NOW | RTLD_NOLOAD);
    REQUIRE(library);
    auto *leftovers = reinterpret_cast<int (*)()>(dlsym(library, "mock_cuda_leftovers"));
    for (int turn = 0; turn < 2; ++turn) {
        {
            const Registry outer = register_in_this_process();
            CHECK(register_in_this_process().devices().size() == 1);
            CHECK(outer.devices().at(0).handle->description == std::string("Mock A"));
            CHECK(leftovers() > 0);
        }
        CHECK(leftovers() == 0);
    }
}
