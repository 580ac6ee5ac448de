// Models larger than their GPU: on the mock, on the emulated CUDA card and on lavapipe. The answers
// are those that transformers gave, which test/models/with_transformers.py recorded.
#include <cmath>
#include <numeric>
#include <random>
#include <set>
#include <thread>

#include <nlohmann/json.hpp>

#include "arrangement.hpp"
#include "backplane/formats.hpp"
#include "backplane/helpers.h"
#include "backplane/offloading.hpp"
#include "engine.hpp"
#include "expert_slots.hpp"
#include "host_runs.hpp"
#include "loading.hpp"
#include "offload_claims.hpp"
#include "placement_report.hpp"
#include "prompt_runs.hpp"
#include "registry.hpp"
#include "seeded_model.hpp"
#include "testing.hpp"
#include "tiny_model.hpp"

using namespace backplane;
using namespace backplane::test;

namespace {

using Json = nlohmann::json;

// A GPU and the CPU. With BACKPLANE_TEST_REAL_GPU set, CUDA and Vulkan take the machine's drivers.
struct Offloading {
    static constexpr const char *missing = "that plugin, its emulator or lavapipe is not built";

    static Path plugin_file(const std::string &gpu) {
        return gpu == "mock" ? Path(build_path("test/lib/mock-gpu.so")) : Path(plugin_path(gpu));
    }

    // Returns false if the build or the machine lacks that kind of GPU.
    bool open(const std::string &gpu) {
        const Path emulator = build_path("test/lib/emulated-cuda/libcuda.so.1");
        const bool is_real = std::getenv("BACKPLANE_TEST_REAL_GPU") != nullptr;
        const Path driver = gpu == "cuda" ? emulator : Path(BACKPLANE_LAVAPIPE);
        if (gpu != "mock" &&
            (BACKPLANE_IS_SANITIZED || !std::filesystem::exists(plugin_file(gpu)) ||
             !(is_real || std::filesystem::exists(driver)))) {
            return false;
        }
        Settings settings;
        settings.assign("plugins.verify=false");
        settings.assign("plugins.probe=false");
        settings.assign("mock-gpu.offloads=true");
        settings.assign("mock-gpu.full_file=" + full_file.string());
        if (gpu == "cuda" && !is_real) {
            settings.assign("cuda.driver=" + driver.string());
            settings.assign("cuda.shared_memory=65536");
            set_variable("MOCK_CUDA_CAPABILITY", "80");
        } else if (gpu == "vulkan" && !is_real) {
            set_variable("VK_DRIVER_FILES", driver.string());
            set_variable("VK_ICD_FILENAMES", driver.string());
            set_variable("MESA_SHADER_CACHE_DIR", build_path("test/mesa-cache-8").string());
        }
        registry.emplace(settings,
                         RegistryOptions{.files = {plugin_path("cpu-baseline"), plugin_file(gpu)},
                                         .scan_directories = false});
        devices = choose_devices(*registry, gpu + "0");
        return true;
    }

    EngineOptions base_options() const {
        return {.context = recorded.at("context"),
                .batch = PromptRuns::shared_batch,
                .sequences = PromptRuns::sequence_count,
                .threads = 1,
                .stream_from = 16,
                .caches_experts_at_once = true};
    }

    // Returns one cap for each placement that the caps from nothing to everything give.
    std::map<std::string, uint64_t> distinct_caps(const Model &model) const {
        const ModelGraph graph = build_model_graph(model, 1);
        EngineOptions options = base_options();
        const uint64_t overhead = free_memory(devices[0]).overhead;
        const uint64_t whole = place(graph, devices, options).bytes[0];
        std::map<std::string, uint64_t> caps;
        constexpr uint64_t step = 12 << 10;
        for (uint64_t less = 0; less < std::min(whole, 100 * step); less += step) {
            options.gpu_memory = overhead + (whole - less) * 100 / 95 + 2;
            const Placement placement = place(graph, devices, options);
            CHECK(placement.bytes[0] <= whole - less + 2);
            caps.emplace(placement_line(placement, devices), options.gpu_memory);
        }
        caps.emplace("nothing", 1);
        return caps;
    }

    // The bound is twice an operation's, since four layers add theirs in squares.
    void check(const std::string &name, const Prediction &prediction, uint32_t sequence,
               size_t row) const {
        const auto own = references.find({sequence, row});
        const std::vector<double> expected =
            own != references.end()
                ? own->second
                : recorded.at("log_probabilities").at(name).at(row).get<std::vector<double>>();
        double squares = 0;
        for (size_t id = 0; id < expected.size(); ++id) {
            squares +=
                std::pow(prediction.log_probability(prediction.logits()[id]) - expected[id], 2);
        }
        CAPTURE(name, sequence, row);
        CHECK(
            std::sqrt(squares / static_cast<double>(expected.size())) <
            2 * (name.ends_with("mxfp4") ? BP_TOLERANCE_QUANTIZED_MATMUL : BP_TOLERANCE_ATTENTION));
    }

    void check_together(Engine &engine, const std::string &name) const {
        INFO(engine.summary());
        runs.together(engine, std::bind_front(&Offloading::check, this, name));
    }

    // These take the place of the record, by sequence and row.
    std::map<std::pair<uint32_t, size_t>, std::vector<double>> references;
    const Json recorded = Json::parse(read_file(BACKPLANE_RECORDED));
    const std::string text = recorded.at("prompt");
    const PromptRuns runs{{text.begin(), text.end()}, recorded.at("positions")};
    const TemporaryDirectory directory;
    const Path full_file = directory / "full"; // takes the mock's memory away
    std::optional<Registry> registry;
    std::vector<Device> devices;
};

// Returns a model for placement alone, whose matrices are large enough to stream by default.
Model large_model(const std::string &name, const Json &changes) {
    Json config = Json::parse(case_config(name));
    config.merge_patch(changes);
    const TemporaryDirectory folder;
    write_seeded_folder(config.dump(), folder.path());
    return load_model(folder.path());
}

ModelGraph large_graph(const std::string &name, const Json &changes) {
    return build_model_graph(large_model(name, changes), 1);
}

std::multiset<uint32_t> operations_on(std::span<const Part> parts, uint32_t device) {
    std::multiset<uint32_t> operations;
    for (const Part &part : parts) {
        for (const bp_node &node : part.nodes) {
            if (part.device == device) {
                operations.insert(node.op);
            }
        }
    }
    return operations;
}

// Returns the hit rate and the fills of a cache with 32 of 128 experts, over 2,000 tokens.
template <class Choose>
std::pair<double, int> simulate_cache(Choose choose) {
    ExpertSlots slots(128, 32);
    int hits = 0;
    int fills = 0;
    for (int token = 0; token < 2000; ++token) {
        slots.finish_fill();
        fills += slots.begin_fill().has_value();
        slots.age();
        std::set<uint32_t> chosen;
        while (chosen.size() < 8) {
            chosen.insert(choose(token));
        }
        for (const uint32_t expert : chosen) {
            hits += slots.use(expert) != BP_NONE;
        }
    }
    return {hits / 16000.0, fills};
}

} // namespace

TEST_CASE_METHOD(Offloading, "at every cap, several sequences give the recorded answers") {
    open("mock");
    const std::string name = GENERATE("qwen3_moe", "gpt_oss", "llama3", "qwen3_5_moe");
    const Model model = seeded_case(name);
    const std::map<std::string, uint64_t> caps = distinct_caps(model);
    CHECK(caps.size() >= 5);
    ExpertCounts counts;
    for (const auto &[line, cap] : caps) {
        EngineOptions options = base_options();
        options.gpu_memory = cap;
        Engine engine(model, devices, options);
        check_together(engine, name);
        counts += engine.expert_counts();
    }
    if (name == "qwen3_moe") {
        CHECK(counts.hits > 0);
        CHECK(counts.misses > 0);
        CHECK(counts.fills > 0);
    }
}

// A GPU rounds its router's weights, and so may settle a near tie otherwise than the record does.
// How it rounds also depends on the length of a step. So the answers to keep are its own for the
// whole model, in the same steps.
TEST_CASE_METHOD(Offloading, "a real plugin keeps its answers while experts stream and turn over") {
    const std::string gpu = GENERATE("cuda", "vulkan");
    SKIP_UNLESS(open(gpu), missing);
    const Model model = seeded_case("qwen3_moe");
    const EngineOptions options = base_options();
    Engine whole(model, devices, options);
    runs.together(whole, [&](const Prediction &prediction, uint32_t sequence, size_t row) {
        std::vector<double> &expected = references[{sequence, row}];
        expected.resize(recorded.at("log_probabilities").at("qwen3_moe").at(row).size());
        for (size_t id = 0; id < expected.size(); ++id) {
            expected[id] = prediction.log_probability(prediction.logits()[id]);
        }
    });

    Engine engine(build_model_graph(model, 1), [&](const ModelGraph &graph) {
        const Arranger arranger({graph, devices, options}, {1});
        const Layout layout{.context = options.context,
                            .batch = options.batch,
                            .gpu_layers = graph.movable_layers(),
                            .cpu_experts = 3,
                            .expert_slots = 3,
                            .streams = true};
        return std::make_unique<Pipeline>(arranger.arrange(layout), graph.sources, devices, 1);
    });
    check_together(engine, "qwen3_moe");
    CHECK(engine.expert_counts().hits > 0);
    CHECK(engine.expert_counts().fills > 0);
}

TEST_CASE_METHOD(Offloading,
                 "a real plugin gives the recorded answers with whole layers streamed") {
    const std::string gpu = GENERATE("cuda", "vulkan");
    SKIP_UNLESS(open(gpu), missing);
    EngineOptions options = base_options();
    options.gpu_layers = 2;
    Engine engine(seeded_case("gpt_oss_mxfp4"), devices, options);
    CHECK_THAT(engine.summary(), has_text("their attention on " + gpu));
    runs.alone(engine, std::bind_front(&Offloading::check, this, "gpt_oss_mxfp4"));
}

TEST_CASE_METHOD(Offloading, "a real plugin streams and caches each type from the CPU's copy") {
    const std::string gpu = GENERATE("cuda", "vulkan");
    SKIP_UNLESS(open(gpu), missing);
    const bool takes_all = BACKPLANE_TEST_FULL || std::getenv("BACKPLANE_TEST_REAL_GPU");
    const std::vector<bp_type> sample = {BP_TYPE_BF16, BP_TYPE_Q4_K, BP_TYPE_MXFP4};
    for (const bp_type type : takes_all ? std::span<const bp_type>(formats::kTypes) : sample) {
        CAPTURE(gpu, bp_traits(type).name);
        const bool has_borrowed = check::check_offloading(devices[0], 1, type, &devices[1]);
        if (std::ranges::count(sample, type) != 0) {
            CHECK(has_borrowed == (type != BP_TYPE_BF16));
        }
    }
}

TEST_CASE_METHOD(Offloading, "stories260K gives the expected tokens at every cap") {
    SKIP_WITHOUT_TEST_DATA();
    const Stories stories;
    std::set<std::string> lines;
    for (const char *cap : {"1", "2", "3", "4", "6", "64"}) {
        const RunResult result = run_host_with(
            {plugin_path("cpu-baseline"), plugin_file("mock")},
            joined(stories.command(),
                   {"--device", "mock0", "--gpu-memory", cap, "-c", "4096", "-b", "16", "--set",
                    "mock-gpu.offloads=true", "--set", "stream_from=2"}));
        CHECK(output_of(result)["tokens"] == stories.expected["expected_ids"]);
        lines.insert(result.err);
    }
    CHECK(lines.size() >= 3);
}

TEST_CASE_METHOD(Offloading, "a long prompt of a split model never returns to the CPU") {
    open("mock");
    const ModelGraph dense = large_graph("llama3", {{"intermediate_size", 32768}});
    const Placement split = place(dense, devices, {.context = 1024, .gpu_layers = 2});
    REQUIRE(split.streaming_parts.size() == 2);
    CHECK(operations_on(split.streaming_parts, 1) == std::multiset<uint32_t>{BP_OP_EMBED});
    CHECK(operations_on(split.parts, 0).count(BP_OP_ATTENTION) == 4);
    CHECK(split.layer_counts == std::vector<uint32_t>{2, 3});

    const Placement none = place(dense, devices, {.context = 1024, .gpu_layers = 0});
    CHECK(operations_on(none.parts, 0).empty());
    CHECK(operations_on(none.streaming_parts, 1).count(BP_OP_ATTENTION) == 4);
}

TEST_CASE_METHOD(Offloading, "experts stream, in steps that grow with the memory") {
    open("mock");
    const ModelGraph model = large_graph(
        "qwen3_moe", {{"moe_intermediate_size", 2752}, {"max_position_embeddings", 16384}});
    const auto placed = [&](uint64_t mebibytes, uint32_t batch = 0) {
        devices[0].info.memory_free = mebibytes << 20;
        return place(model, devices,
                     {.context = 16384, .batch = batch, .cpu_expert_layers = UINT32_MAX});
    };
    const Placement roomy = placed(4000);
    CHECK(roomy.graph.limits.max_tokens == 8192);
    CHECK(operations_on(roomy.streaming_parts, 0).count(BP_OP_EXPERT_SUM) >= 3);
    CHECK(roomy.cached_experts.empty()); // the flag keeps them off the GPU
    CHECK(placed(1000).graph.limits.max_tokens == 4096);
    CHECK(placed(500).graph.limits.max_tokens == 2048);
    CHECK(placed(4000, 300).graph.limits.max_tokens == 300);
}

TEST_CASE_METHOD(Offloading,
                 "by default the embeddings leave first, and slots replace some layers") {
    open("mock");
    // Each of the four layers has 12 MiB of experts, and the embeddings take 4 MiB.
    const ModelGraph model =
        large_graph("qwen3_moe", {{"moe_intermediate_size", 2752}, {"vocab_size", 32768}});
    const auto placed = [&](uint64_t mebibytes, uint32_t percentage = 30) {
        return place(model, devices,
                     {.context = 64,
                      .batch = 1,
                      .stream_from = 1,
                      .gpu_memory = (mebibytes << 20) * 100 / 95,
                      .expert_cache = percentage,
                      .caches_experts_at_once = true});
    };
    CHECK(placed(60).parts.size() == 1);
    CHECK(operations_on(placed(55).parts, 1) == std::multiset<uint32_t>{BP_OP_EMBED});

    const Placement cached = placed(30);
    CHECK(cached.layer_counts == std::vector<uint32_t>{5, 0});
    CHECK_THAT(placement_line(cached, devices),
               has_text("embeddings on cpu0; experts of 3 layers on cpu0; 3 of those layers cache "
                        "4 of 12 experts on mock0"));
    CHECK(placed(30, 0).cpu_expert_layers == 2);
    CHECK(placed(30, 0).cached_experts.empty());
}

TEST_CASE_METHOD(Offloading, "rules send weights to the CPU, where they still stream") {
    open("mock");
    const Model model = seeded_case("qwen3_moe");
    const auto with_rules = [&](std::vector<WeightRule> rules) {
        EngineOptions options = base_options();
        options.weight_rules = std::move(rules);
        return options;
    };
    const ModelGraph graph = build_model_graph(model, 1);
    const EngineOptions options = with_rules(
        {{R"(blk\.0\.)", "MOCK0"}, {R"(blk\.[01]\.ffn_up_exps)", "CPU"}, {"attn_q.weight", "CPU"}});
    const Placement placement = place(graph, devices, options);
    CHECK(operations_on(placement.parts, 1).count(BP_OP_EXPERT_MATMUL) == 2);
    CHECK(operations_on(placement.parts, 1).count(BP_OP_MATMUL) == 3);
    CHECK(placement.streaming_parts.size() == 1);
    Engine engine(model, devices, options);
    check_together(engine, "qwen3_moe");

    CHECK_THROWS_WITH(place(graph, devices, with_rules({{"(", "CPU"}})),
                      has_text("'(' is no regular expression"));
    CHECK_THROWS_WITH(place(graph, devices, with_rules({{"exps", "CUDA3"}})),
                      has_text("does not run on 'CUDA3'; choose from CPU, mock0"));
}

TEST_CASE_METHOD(Offloading, "nothing streams through a GPU that is measured to be slower") {
    open("mock");
    EngineOptions options = base_options();
    options.stream_from = 0;
    options.gpu_layers = 1;
    const ModelGraph model = large_graph("llama3", {{"intermediate_size", 32768}});
    static const bp_plugin *original;
    original = devices[0].plugin;
    bp_plugin slow = *original;
    slow.submit = [](bp_program *program, const bp_step *step, bp_error *error) {
        std::this_thread::sleep_for(std::chrono::milliseconds(20) * step->token_count);
        return original->submit(program, step, error);
    };
    devices[0].plugin = &slow;
    CHECK_THAT(place_and_load(model, devices, options)->summary(), !has_text("stream"));
}

TEST_CASE_METHOD(Offloading, "a partial device is timed, and the line says what it runs") {
    open("mock");
    const ModelGraph model = large_graph("llama3", {{"intermediate_size", 32768}});
    static const bp_plugin *original;
    original = devices[0].plugin;
    bp_plugin partial = *original;
    partial.extension = nullptr;
    partial.estimate = nullptr;
    devices[0].plugin = &partial;
    const auto placed = [&] { return place(model, devices, {.context = 64, .threads = 1}); };

    SECTION("one that only embeds has no layer") {
        partial.supports = [](const bp_device *, const bp_graph *, const bp_node *node) {
            return node->op == BP_OP_EMBED;
        };
        CHECK_THAT(placement_line(placed(), devices),
                   has_text("some operations on mock0") && has_text("5 of 5 layers on cpu0"));
        devices[0].is_named = false;
        CHECK(operations_on(placed().parts, 0).empty());
    }
    SECTION("one that multiplies slowly gets nothing") {
        partial.supports = [](const bp_device *, const bp_graph *, const bp_node *node) {
            return node->op != BP_OP_ATTENTION;
        };
        partial.submit = [](bp_program *program, const bp_step *step, bp_error *error) {
            std::this_thread::sleep_for(std::chrono::milliseconds(500));
            return original->submit(program, step, error);
        };
        devices[0].is_named = false;
        CHECK(operations_on(placed().parts, 0).empty());
    }
    SECTION("independent nodes share a trip") {
        partial.supports = [](const bp_device *, const bp_graph *, const bp_node *node) {
            return node->op == BP_OP_MATMUL;
        };
        CHECK(std::ranges::count(placed().parts, 0, &Part::device) == 4 * 4 + 1);
    }
    SECTION("without an estimate its memory is not endless") {
        devices[0].info.memory_free = 30 << 20; // each layer has 12 MiB of weights
        const std::vector<uint32_t> counts =
            place(model, devices, {.context = 64, .batch = 1}).layer_counts;
        CHECK(counts == std::vector<uint32_t>{3, 2});
    }
    SECTION("no step is longer than it says") {
        devices[0].info.max_step_tokens = 24;
        CHECK(placed().graph.limits.max_tokens == 24);
        CHECK_THROWS_WITH(place(model, devices, {.context = 64, .sequences = 25}),
                          has_text("mock0 takes at most 24 tokens in a step"));
    }
}

TEST_CASE_METHOD(Offloading, "where memory is short only the experts stay in their file") {
    open("mock");
    const TemporaryDirectory folder;
    write_gguf(seeded_case("gpt_oss_mxfp4"), folder / "model.gguf");
    const Model model = load_model(folder / "model.gguf");
    std::vector<Device> cpu = {devices[1]};
    const EngineOptions options{.context = recorded.at("context"), .batch = 4, .threads = 1};
    const ModelGraph graph = build_model_graph(model, 1);
    cpu[0].info.memory_free = place(graph, cpu, options).bytes[0];
    Engine engine(model, cpu, options);
    runs.alone(engine, std::bind_front(&Offloading::check, this, "gpt_oss_mxfp4"));

    write_gguf(large_model("qwen3_moe", {{"moe_intermediate_size", 2752}}), folder / "large.gguf");
    cpu[0].info.memory_free = 10 << 20;
    const Placement placement =
        place(build_model_graph(load_model(folder / "large.gguf"), 1), cpu, options);
    for (const bp_node &node : placement.graph.nodes) {
        if (node.op == BP_OP_MATMUL || node.op == BP_OP_EXPERT_SUM) {
            CHECK(((placement.graph.weights[node.weights[0]].hints & BP_WEIGHT_KEEP_IN_PLACE) !=
                   0) == (node.op == BP_OP_EXPERT_SUM));
        }
    }
}

TEST_CASE_METHOD(Offloading, "a fixed split changes to the cache only where the routing pays") {
    open("mock");
    const Model model = large_model("qwen3_moe", {{"moe_intermediate_size", 2752}});
    const ModelGraph graph = build_model_graph(model, 1);
    const EngineOptions options{
        .context = 192, .batch = 2, .threads = 1, .stream_from = 2, .gpu_memory = 22 << 20};
    const Placement fixed = place(graph, devices, options);
    REQUIRE(fixed.with_expert_cache);
    CHECK(fixed.cached_experts.empty());

    SECTION("by the forecast") {
        std::mt19937 random;
        const bool is_random = GENERATE(true, false);
        CacheForecast forecast(fixed);
        for (int token = 0; token < 512; ++token) {
            for (const Part &part : fixed.parts) {
                std::vector<float> routing(12);
                std::iota(routing.begin(), routing.end(), 0.0F);
                std::shuffle(routing.begin(), is_random ? routing.end() : routing.begin() + 4,
                             random);
                const float *const inputs[] = {routing.data(), routing.data()};
                forecast.note_part(
                    part,
                    {.token_count = 1, .sequence_count = 1, .selected_count = 1, .inputs = inputs},
                    1);
            }
            forecast.note_step(fixed.cpu_expert_layers + 0.5);
        }
        CHECK(forecast.verdict().has_value() == !is_random);
    }
    SECTION("and the text goes on as it would have") {
        Engine plain(model, {devices[1]}, {.context = 192, .threads = 1});
        Pipeline *pipeline = nullptr;
        Engine engine(graph, [&](const ModelGraph &own) {
            std::unique_ptr<Pipeline> loaded = place_and_load(own, devices, options);
            pipeline = loaded.get();
            return loaded;
        });
        const std::vector<int32_t> more = {1, 2, 3, 4, 5};
        plain.prefill(0, more);
        engine.prefill(0, more);
        const bool has_memory = GENERATE(true, false);
        if (!has_memory) {
            write_file(full_file, "");
        }
        pipeline->begin_to_cache_experts();
        CHECK(has_text("layers cache").match(engine.summary()) == has_memory);
        const Prediction expected = plain.prefill(0, more, Logits::all);
        const Prediction actual = engine.prefill(0, more, Logits::all);
        CHECK(std::ranges::equal(actual.logits(), expected.logits(), [](float a, float b) {
            return std::abs(a - b) < 2 * BP_TOLERANCE_ATTENTION;
        }));
        CHECK((engine.expert_counts().hits > 0) == has_memory);
    }
}

TEST_CASE("slots follow the experts that a text uses, and stay put under random routing") {
    std::mt19937 random;
    const auto [random_hits, random_fills] = simulate_cache([&](int) { return random() % 128; });
    CHECK_THAT(random_hits, WithinAbs(0.25, 0.02));
    CHECK(random_fills < 200);

    // Nine uses in ten go to 24 experts, which change halfway.
    const auto [hits, fills] = simulate_cache([&](int token) {
        return random() % 10 == 0 ? random() % 128 : (token < 1000 ? 50 : 100) + random() % 24;
    });
    CHECK(hits > 0.85);
    CHECK(fills < 100);
}

TEST_CASE("no upload overwrites a matrix that is yet to be read, and uploads run ahead") {
    std::mt19937 random(GENERATE(1, 2, 3, 4));
    GraphBuilder g;
    for (int phase = 0; phase < 30; ++phase) {
        const ValueId x = g.input(1024);
        for (uint32_t count = 1 + random() % 3; count > 0; --count) {
            const auto rows = static_cast<uint32_t>(2 + random() % 40);
            g.output(g.matmul(x, g.weight("w", {BP_TYPE_F32, 1024, rows, 1, BP_WEIGHT_STREAM})));
        }
    }
    const bp_graph graph = g.graph().view();
    const std::vector<plugin::Phase> phases = plugin::fuse(graph);
    const plugin::StreamPlan plan(
        graph, phases, [](const bp_weight_info &info) { return bp_weight_bytes(&info); });
    CHECK(plan.ring_bytes() <= 2 * 3 * 41 * 4096);

    struct Copier {
        std::vector<uint32_t> pages; // the weight that each has
        size_t phase = 0;
        size_t followed = 0;
        size_t early = 0;
        std::set<size_t> marks;

        void follow_phases() { followed = phase; }
        void mark(size_t marked) { marks.insert(marked); }
        void await(size_t awaited) const { CHECK(marks.contains(awaited)); }
        void upload(const plugin::StreamPlan::Upload &upload) {
            CHECK(followed == phase);
            early += upload.phase > phase;
            std::fill_n(&pages.at(upload.offset / 4096), upload.bytes / 4096, upload.weight);
        }
    } copier{std::vector<uint32_t>(plan.ring_bytes() / 4096, BP_NONE)};
    for (; copier.phase < phases.size(); ++copier.phase) {
        plan.prepare(copier.phase, copier);
        for (const plugin::StreamPlan::Upload &upload : plan.read_by(copier.phase)) {
            CHECK(std::ranges::count(copier.pages, upload.weight) ==
                  static_cast<ptrdiff_t>(upload.bytes / 4096));
        }
    }
    CHECK(copier.early > g.graph().weights.size() / 2);
}
