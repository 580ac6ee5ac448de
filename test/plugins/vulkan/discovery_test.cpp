// Which devices a machine has, which of them are one, and what becomes of a driver's failures.
#include "engine.hpp"
#include "placement.hpp"
#include "vulkan_machine.hpp"

using namespace backplane;
using namespace backplane::test;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

struct MockDriver : VulkanMachine {
    MockDriver() {
        write_manifest(false);
        use_drivers(manifest);
        environment["MOCK_VULKAN_LOG"] = log;
        environment["BACKPLANE_PLUGINS_VERIFY"] = "false"; // the mock computes nothing
        install("A card=0");
    }

    void write_manifest(bool is_portability_driver) const {
        const json driver = {{"api_version", "1.2.0"},
                             {"library_path", build_path("test/lib/libmock-vulkan.so").string()},
                             {"is_portability_driver", is_portability_driver}};
        write_file(manifest, json{{"file_format_version", "1.0.1"}, {"ICD", driver}}.dump());
    }

    // In the words of mock_driver.cpp.
    void install(const std::string &devices) { environment["MOCK_VULKAN_DEVICES"] = devices; }

    void add_cuda(int card_count) {
        plugins.push_back(plugin_path("cuda"));
        environment["BACKPLANE_CUDA_DRIVER"] = build_path("test/lib/mock-cuda/libcuda.so.1");
        environment["MOCK_CUDA_CARDS"] = std::to_string(card_count);
    }

    void show_only(const std::string &cards) {
        launcher.push_back("CUDA_VISIBLE_DEVICES=" + cards);
    }

    // Each is an id, a name, and then `default`, `hidden` or the id that it is the same as.
    Words gpus() const {
        const json devices = listing()["devices"];
        Words lines;
        for (const json &entry : devices) {
            if (entry["kind"] != "cpu") {
                lines.push_back(
                    entry["id"].get<std::string>() + " " + entry["description"].get<std::string>() +
                    (entry["default"] == true ? " default" : "") +
                    (entry["hidden"] == true ? " hidden" : "") +
                    (entry["same_as"].is_null() ? ""
                                                : " = " + entry["same_as"].get<std::string>()));
            }
        }
        return lines;
    }

    // The listing has the reason and the hint, and a run that asks for a GPU fails. Returns the
    // messages of a run that goes on with the CPU.
    std::string check_unusable(const std::string &reason, const std::string &hint) const {
        const json verdict = listing()["plugins"].back();
        REQUIRE(verdict["name"] == "vulkan");
        CHECK_THAT(verdict["reason"], has_text(reason));
        CHECK_THAT(verdict["hint"], has_text(hint));
        for (const char *name : {"vulkan0", "gpu"}) {
            const RunResult refusal = run({"--device", name});
            REQUIRE(refusal.status == 1);
            CHECK_THAT(refusal.err.substr(refusal.err.find("error: ")), has_text(reason));
        }
        const RunResult fallback = run();
        CHECK(output_of(fallback)["devices"] == json{"cpu0"});
        check_nothing_is_left();
        return fallback.err;
    }

    void check_nothing_is_left() const {
        std::istringstream lines(fs::exists(log) ? read_file(log) : "");
        int left = 0;
        for (std::string line; std::getline(lines, line);) {
            left += line.starts_with("made") - line.starts_with("destroyed");
        }
        CHECK(left == 0);
    }

    fs::path manifest = directory / "mock.json";
    fs::path log = directory / "driver.log";
};

} // namespace

#define SKIP_WITHOUT_LOADER()                                                                      \
    SKIP_UNLESS(                                                                                   \
        run_program({"true"}, {.environment = {{"LD_PRELOAD", "libvulkan.so.1"}}}).err.empty(),    \
        "this machine has no Vulkan loader")

#define SKIP_WITHOUT_LOADER_AND_CUDA()                                                             \
    SKIP_WITHOUT_LOADER();                                                                         \
    SKIP_UNLESS(fs::exists(plugin_path("cuda")), "the CUDA plugin was not built")

TEST_CASE("the plugin needs no Vulkan library in order to load") {
    const RunResult result = run_program({"readelf", "--dynamic", plugin_path("vulkan")});
    REQUIRE_THAT(result.out, has_text("[libc.so"));
    CHECK_THAT(result.out, !has_text("[libvulkan"));
}

TEST_CASE_METHOD(MockDriver, "a machine without a loader runs on the CPU, with no warning") {
    // The search for a library ends at the first file of its name.
    write_file(directory / "libvulkan.so.1", "");
    write_file(directory / "libvulkan.so", "");
    environment["LD_LIBRARY_PATH"] = directory.path();
    CHECK_THAT(check_unusable("libvulkan.so.1", "libvulkan1"), !has_text("warning: vulkan"));
}

TEST_CASE_METHOD(MockDriver, "a machine without a driver runs on the CPU, with no warning") {
    SKIP_WITHOUT_LOADER();
    use_drivers(directory / "absent.json");
    CHECK_THAT(check_unusable("there is no Vulkan driver", "mesa-vulkan-drivers"),
               !has_text("warning: vulkan"));
}

TEST_CASE_METHOD(MockDriver, "a driver without its hardware gives no warning") {
    SKIP_WITHOUT_LOADER();
    install("");
    environment["MOCK_VULKAN_FAIL"] = GENERATE("", "vkEnumeratePhysicalDevices=-3");
    CHECK_THAT(check_unusable("found its hardware", "/dev/dri"), !has_text("warning: vulkan"));
}

TEST_CASE_METHOD(MockDriver, "a driver that fails to start is never passed over in silence") {
    SKIP_WITHOUT_LOADER();
    environment["MOCK_VULKAN_FAIL"] =
        GENERATE("vkCreateInstance=-1", "vkEnumeratePhysicalDevices=-1");
    CHECK_THAT(check_unusable("out of memory", "VK_LOADER_DEBUG"),
               has_text("warning: vulkan: going without Vulkan"));
}

TEST_CASE_METHOD(MockDriver, "a bad setting is named") {
    const std::string key = GENERATE("PATH", "DOT_PRODUCT", "LARGEST_BUFFER");
    environment["BACKPLANE_VULKAN_" + key] = "plenty";
    CHECK_THAT(check_unusable("is 'plenty', not", "correct the setting"),
               has_text("warning: vulkan"));
}

TEST_CASE_METHOD(MockDriver, "a card that cannot run the shaders is named, and hides no other") {
    SKIP_WITHOUT_LOADER();
    const auto [card, reason] = GENERATE(table<std::string, std::string>({
        {"A old", "A is left out: its driver offers Vulkan 1.1"},
        {"A no-addresses", "A is left out: its driver lacks bufferDeviceAddress"},
    }));
    install(card);
    CHECK_THAT(check_unusable(reason, "update"), has_text("warning: vulkan: " + reason));

    install(card + "; B");
    CHECK(gpus() == Words{"vulkan0 B default"});
}

TEST_CASE_METHOD(MockDriver, "a run on the CPU alone never starts the driver") {
    SKIP_WITHOUT_LOADER();
    CHECK(output_of(run({"--device", "none"}))["devices"] == json{"cpu0"});
    CHECK_FALSE(fs::exists(log));
    CHECK(gpus() == Words{"vulkan0 A default"});
    CHECK_THAT(read_file(log), has_text("vkCreateInstance") && !has_text("vkCreateDevice"));
}

TEST_CASE_METHOD(MockDriver, "a failure halfway through set-up is explained, and leaves nothing") {
    SKIP_WITHOUT_LOADER();
    const auto [failure, message] = GENERATE(table<std::string, std::string>({
        {"vkCreateDevice=-3", "cannot open the GPU: the driver failed to initialize"},
        {"vkCreatePipelineLayout=-1", "the host is out of memory"},
        {"vkCreatePipelineCache=-2", "the GPU is out of memory"},
        {"vkCreateCommandPool=-4", "the GPU was lost"},
        {"vkCreateFence=-10", "no more objects"},
    }));
    environment["MOCK_VULKAN_FAIL"] = failure;
    const RunResult result = run();
    CHECK(result.status == 1);
    CHECK(result.out.empty());
    CHECK_THAT(result.err, has_text("error: vulkan0 (vulkan) cannot open a session") &&
                               has_text(message) && has_text("--device"));
    check_nothing_is_left();
}

TEST_CASE_METHOD(MockDriver, "a card that cannot give the known answer leaves the run to the CPU") {
    SKIP_WITHOUT_LOADER();
    const RunResult result = run({"--set", "plugins.verify=true"});
    CHECK(output_of(result)["devices"] == json{"cpu0"});
    CHECK_THAT(result.err, has_text("vulkan0 (vulkan) is refused") && has_text("out of memory"));
    check_nothing_is_left();
}

TEST_CASE_METHOD(MockDriver, "a portability driver is found, and told that we know its limits") {
    SKIP_WITHOUT_LOADER();
    write_manifest(true);
    install("A portable");
    CHECK_THAT(run().err, has_text("vulkan0 (vulkan) cannot") && has_text("out of memory"));
    CHECK_THAT(read_file(log), has_text("enabled VK_KHR_portability_subset"));
    check_nothing_is_left();
}

TEST_CASE_METHOD(MockDriver, "a discrete card goes before a larger integrated one in any order") {
    SKIP_WITHOUT_LOADER();
    install(GENERATE("S software; I integrated gib=32; D gib=12",
                     "D gib=12; I integrated gib=32; S software"));
    CHECK(gpus() == Words{"vulkan0 D default", "vulkan1 I", "vulkan2 S"});
    CHECK(device("vulkan0")["memory_total"] == uint64_t{12} << 30);
    CHECK(device("vulkan1")["memory_total"] == uint64_t{32} << 30);

    install("S software; I integrated");
    CHECK(gpus() == Words{"vulkan0 I default", "vulkan1 S"});
}

TEST_CASE_METHOD(MockDriver, "the plugin's name means software only if it has nothing else") {
    SKIP_WITHOUT_LOADER();
    const Words flags = {"--device", "vulkan", "-ts", "0,1"};
    install("A card=0; B card=1");
    CHECK_THAT(run(flags).err, has_text("vulkan1 (vulkan) cannot"));
    install("A card=0; S software");
    CHECK_THAT(run(flags).err, has_text("error: ") && !has_text("vulkan1"));
    install("S software");
    CHECK_THAT(run({"--device", "vulkan"}).err, has_text("vulkan0 (vulkan) cannot"));
}

TEST_CASE_METHOD(MockDriver, "a card under two drivers is one, and the native driver serves it") {
    SKIP_WITHOUT_LOADER();
    install(GENERATE("T uuid=0 driver=dozen; N card=0", "N card=0; T uuid=1 bus=0 driver=dozen"));
    CHECK(gpus() == Words{"vulkan0 N default", "vulkan1 T = vulkan0"});
    CHECK_THAT(run({"--device", "vulkan0,vulkan1"}).err, has_text("are the same hardware"));
}

TEST_CASE_METHOD(MockDriver, "cards that only look alike stay two") {
    SKIP_WITHOUT_LOADER();
    install(GENERATE("A card=0; A card=1", "A uuid=0 bus=0; A uuid=0 bus=1",
                     "A uuid=0 bus=0; A uuid=1 bus=0", "A; A"));
    CHECK(gpus() == Words{"vulkan0 A default", "vulkan1 A default"});
}

TEST_CASE_METHOD(MockDriver, "a card under CUDA and Vulkan is one, and CUDA serves it") {
    SKIP_WITHOUT_LOADER_AND_CUDA();
    const std::string identity = GENERATE("card=0", "uuid=0", "uuid=3 bus=0");
    const bool is_integrated = GENERATE(false, true);
    install("A nvidia " + identity + (is_integrated ? " integrated" : ""));
    CHECK(gpus() == Words{"vulkan0 A default"});

    add_cuda(1);
    environment["MOCK_CUDA_INTEGRATED"] = is_integrated ? "1" : "0";
    CHECK(gpus() == Words{"cuda0 Mock A default", "vulkan0 A = cuda0"});
    CHECK(output_of(run())["devices"] == json{"cuda0"});
    CHECK(output_of(run({"--device", "gpu"}))["devices"] == json{"cuda0"});
}

TEST_CASE_METHOD(MockDriver, "a card that CUDA cannot serve is served by Vulkan") {
    SKIP_WITHOUT_LOADER_AND_CUDA();
    add_cuda(1);
    environment["MOCK_CUDA_CAPABILITY"] = "61";
    environment["MOCK_CUDA_FAIL"] = "cuModuleLoadData=209";
    install("A nvidia card=0");
    CHECK(gpus() == Words{"vulkan0 A default"});
    CHECK_THAT(host({"--list-devices"}).err, has_text("going without CUDA: card 0"));

    environment["MOCK_CUDA_CARDS"] = "2";
    environment["MOCK_CUDA_FAIL_CARD"] = "0";
    install("A nvidia card=0; B nvidia card=1");
    show_only("0,1");
    CHECK(gpus() == Words{"cuda0 Mock B default", "vulkan0 A default", "vulkan1 B = cuda0"});
}

TEST_CASE_METHOD(MockDriver, "a card that is hidden from CUDA does not return through Vulkan") {
    SKIP_WITHOUT_LOADER_AND_CUDA();
    add_cuda(1);
    install("A nvidia card=0; B nvidia card=1");
    show_only("1"); // CUDA's numbers need not follow the bus
    CHECK(gpus() == Words{"cuda0 Mock A default", "vulkan0 A = cuda0", "vulkan1 B hidden"});
    CHECK(output_of(run())["devices"] == json{"cuda0"});
}

TEST_CASE_METHOD(MockDriver, "without CUDA, cards are hidden by their number or UUID") {
    SKIP_WITHOUT_LOADER();
    install("B nvidia card=1; A nvidia card=0; C card=2");
    show_only(GENERATE("1", "GPU-b0b1b2b3-b4", "1,-1,0"));
    CHECK(gpus() == Words{"vulkan0 B default", "vulkan1 A hidden", "vulkan2 C default"});
}

TEST_CASE_METHOD(MockDriver, "a hidden card is listed, and used only when named") {
    SKIP_WITHOUT_LOADER();
    install("A nvidia card=0");
    show_only(GENERATE("", "-1"));
    CHECK_THAT(host({"--list-devices"}).out, has_text("hidden by CUDA_VISIBLE_DEVICES"));
    CHECK(output_of(run())["devices"] == json{"cpu0"});
    CHECK_THAT(run({"--device", "gpu"}).err, has_text("vulkan0: hidden by CUDA_VISIBLE_DEVICES"));
    CHECK_THAT(run({"--device", "vulkan"}).err, has_text("vulkan0 (vulkan) cannot"));
}

TEST_CASE_METHOD(MockDriver, "a card multiplies with the dot product that it accelerates") {
    SKIP_WITHOUT_LOADER();
    install("A");
    CHECK(device("vulkan0")["properties"]["path"] == "portable");

    // Matrices on a card that lacks the mixed form are emulated, and so are not used.
    const auto [card, form, constant] = GENERATE(table<std::string, std::string, std::string>({
        {"A room=64 signed matrices", "signed", "constant 100 is 1"},
        {"A room=64 signed mixed", "mixed", "constant 100 is 0"},
        {"A room=64 mixed", "mixed", "constant 100 is 0"},
    }));
    install(card);
    const json properties = device("vulkan0")["properties"];
    CHECK(properties["path"] == "dot");
    CHECK(properties["dot_product"] == form);
    CHECK(output_of(run())["devices"] == json{"vulkan0"});
    CHECK_THAT(read_file(log), has_text(constant));
}

TEST_CASE_METHOD(MockDriver, "the memory model is enabled with its device scope, or not at all") {
    SKIP_WITHOUT_LOADER();
    install("A room=64 mixed matrices no-device-scope");
    CHECK(device("vulkan0")["properties"]["path"] == "dot");
    CHECK(run().status == 0);
    CHECK_THAT(read_file(log), !has_text("enabled the memory model"));

    install("A room=64 mixed matrices");
    CHECK(device("vulkan0")["properties"]["path"] == "matrix");
    CHECK(run().status == 0);
    CHECK_THAT(read_file(log), has_text("enabled the memory model with device scope"));
}

TEST_CASE_METHOD(MockDriver, "a card with matrix units reads prompts with portable matrices") {
    SKIP_WITHOUT_LOADER();
    install("A room=64 mixed matrices");
    CHECK(host({"run", "-m", model, "-p", std::string(48, 'a'), "-n", "1"}).status == 0);

    // These are CooperativeMatrixKHR and CooperativeMatrixNV.
    CHECK_THAT(read_file(log), has_text("capability 6022") && !has_text("capability 5357"));
}

// At this context each of the four layers has a cache of 16 MiB.
TEST_CASE_METHOD(MockDriver, "what the card's memory cannot hold goes to another type") {
    SKIP_WITHOUT_LOADER();
    write_gguf(tiny_model(131072), model);
    const Words flags = {"-c", "131072", "-b", "8"};
    install("A room=100");
    CHECK_THAT(run(flags).err, !has_text("warning: vulkan"));
    CHECK_THAT(read_file(log), has_text("16 MiB of type 0") && !has_text("16 MiB of type 2"));

    install("A room=40");
    const RunResult result = run(flags);
    CHECK(output_of(result)["devices"] == json{"vulkan0"});
    CHECK_THAT(result.err, has_text("warning: vulkan: the GPU's memory is full"));
    CHECK_THAT(read_file(log), has_text("16 MiB of type 2") && !has_text("of type 1"));

    install("A room=40 host=8");
    CHECK_THAT(run(flags).err, has_text("error: vulkan0 (vulkan) cannot make a cache"));
    CHECK_THAT(run({"-b", "8"}).err,
               has_text("5 of 5 layers on vulkan0 (vulkan, A); context 65536"));
    check_nothing_is_left();
}

TEST_CASE_METHOD(MockDriver, "a server's cache ends at the largest buffer, and stays on the card") {
    SKIP_WITHOUT_LOADER();
    // The shaders' own limit is 2 GiB less a byte, and a token takes 8 KiB of a layer's cache.
    const auto [card, tokens] = GENERATE(table<std::string, uint32_t>({
        {"A gib=80", (2048 << 7) - BP_PAGE_TOKENS},
        {"A gib=80 largest=1280", 1280 << 7},
        {"A gib=80 largest=128", 128 << 7},
    }));
    install(card);
    const Model tiny = tiny_model(131072);
    ModelGraph graph = build_model_graph(tiny, 1);
    for (bp_cache_info &cache : graph.graph.caches) {
        cache.head_count = 64;
    }
    const Registry registry = open_registry();
    const Placement placement =
        place(graph, choose_devices(registry, "vulkan0"), {.sequences = 64, .shares_cache = true});
    CHECK(placement.cache_tokens == tokens);
    CHECK(placement.context == std::min(tokens, 131072U));
    REQUIRE(placement.parts.size() == 1);
    CHECK(placement.parts[0].device == 0);
}

TEST_CASE_METHOD(MockDriver, "a card's memory is counted as models come and go") {
    SKIP_WITHOUT_LOADER();
    const bool has_budget = GENERATE(true, false);
    install(has_budget ? "A gib=1 room=1024 budget" : "A gib=1 room=1024");
    const Registry registry = open_registry();
    const std::vector<Device> devices = choose_devices(registry, "vulkan0");
    const Model tiny = tiny_model(1 << 20); // whose caches take 512 MiB
    {
        const Engine first(tiny, devices, {.batch = 8, .threads = 1});
        CHECK(first.context() == 1 << 20);

        // The estimate, which stands in for a budget, has 64 MiB for the driver.
        CHECK_THAT(free_memory(devices[0]).now >> 20, WithinAbs(has_budget ? 510 : 446, 3));
        const Engine second(tiny, devices, {.batch = 8, .threads = 1});
        CHECK(second.device_ids() == Words{"vulkan0"});
        CHECK(second.context() < first.context());
    }
    CHECK(free_memory(devices[0]).now == 1 << 30);
    CHECK_THAT(read_file(log), !has_text("128 MiB of type 2"));
}
