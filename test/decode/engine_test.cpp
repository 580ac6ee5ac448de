// Steps and sequences. However tokens are grouped and placed, the results must be those of
// one sequence alone on the CPU, which test/plugins compares with llama.cpp.
#include <algorithm>

#include "pipeline.hpp"
#include "tensor_views.hpp"
#include "tiny_engine.hpp"

using namespace backplane;
using namespace backplane::test;

TEST_CASE_METHOD(Tiny, "sequences that share steps and reuse pages predict what each does alone") {
    const bool split = GENERATE(false, true);
    CAPTURE(split);
    Engine engine(
        model, split ? gpus({1024, 1024}) : cpu(),
        {.context = 192, .sequences = 3, .predictions = 6, .threads = 2, .gpu_layers = 4});
    std::vector<Tokens> texts(3);
    for (int step = 0; step < 20; ++step) {
        std::vector<Feed> feeds;
        for (uint32_t place = 0; place < texts.size(); ++place) {
            const uint32_t sequence = (place + step) % texts.size();
            const bool decodes = random() % 2 == 0;
            const Tokens more = random_tokens(decodes ? 1 : 2 + random() % 90);
            Tokens &text = texts[sequence];
            if (text.size() + more.size() > engine.context()) {
                text.resize(random() % (engine.context() - more.size()));
                engine.truncate(sequence, text.size());
            }
            text.insert(text.end(), more.begin(), more.end());
            feeds.push_back({sequence, std::span(text).last(more.size()),
                             decodes ? 1 : static_cast<uint32_t>(random() % 3)});
        }
        engine.submit(feeds, Logits::all);
        const std::vector<Prediction> predictions = engine.wait();

        size_t row = 0;
        for (const Feed &feed : feeds) {
            const std::span text = texts[feed.sequence];
            for (uint32_t left = feed.predictions; left > 0; --left) {
                CAPTURE(step, row);
                check_as_alone(predictions.at(row++), text.first(text.size() + 1 - left));
            }
        }
        CHECK(row == predictions.size());
    }
}

TEST_CASE_METHOD(Tiny, "a prompt gives the same in batches of any size") {
    const Tokens prompt = random_tokens(130);
    Engine engine(model, cpu(), {.batch = GENERATE(1U, 3U, 65U, 129U), .threads = 1});
    check_as_alone(engine.prefill(0, prompt, Logits::all), prompt);
}

TEST_CASE_METHOD(Tiny, "a cache of 8 bits predicts nearly what one of 16 does") {
    const Tokens prompt = random_tokens(130);
    Engine engine(model, cpu(),
                  {.batch = GENERATE(1U, 65U), .threads = 1, .cache_type = BP_TYPE_Q8_0});
    const Prediction ours = engine.prefill(0, prompt, Logits::all);
    const Prediction exact = alone.prefill(0, prompt, Logits::all);
    CHECK_FALSE(std::ranges::equal(ours.logits(), exact.logits()));
    for (size_t id = 0; id < exact.logits().size(); ++id) {
        REQUIRE_THAT(ours.logits()[id],
                     WithinAbs(exact.logits()[id], BP_TOLERANCE_QUANTIZED_ATTENTION));
    }
}

TEST_CASE_METHOD(Tiny, "a step that is refused leaves the engine as it was") {
    Engine engine(model, cpu(), {.context = 8, .batch = 6, .sequences = 2, .threads = 1});
    const Tokens text = random_tokens(9);
    const auto first = [&](size_t count) { return std::span(text).first(count); };
    const auto submit = [&](const std::vector<Feed> &feeds) { engine.submit(feeds); };
    engine.prefill(1, first(7));

    CHECK_THROWS_WITH(submit({{0, first(2)}, {1, first(2)}}), has_text("9 tokens do not fit"));
    CHECK_THROWS_WITH(engine.prefill(0, text), has_text("9 tokens do not fit"));
    CHECK_THROWS_WITH(submit({{0, first(7)}}), has_text("limits"));
    CHECK_THROWS_WITH(submit({{0, first(1)}, {0, first(1)}}), has_text("its own sequence"));
    CHECK_THROWS_WITH(submit({{0, first(1)}, {2, first(1)}}), has_text("too few free pages"));
    CHECK_THROWS_WITH(engine.prefill(0, Tokens{30}), has_text("token 30 has no embedding"));
    CHECK_THROWS_WITH(engine.prefill(0, Tokens{BP_PREVIOUS_CHOICE(0)}), has_text("no embedding"));

    CHECK_THROWS_WITH(engine.wait(), has_text("no step is in flight"));
    REQUIRE(engine.length(0) == 0);
    check_as_alone(engine.prefill(0, first(8), Logits::all), first(8));
}

TEST_CASE_METHOD(Tiny, "weights that are not numbers give an error") {
    Model damaged = model;
    damaged.tensors.back().read = [](uint64_t, std::span<std::byte> to) {
        std::ranges::fill(to, std::byte{0xff});
    };
    Engine engine(damaged, cpu(), {.threads = 1});
    CHECK_THROWS_WITH(engine.prefill(0, Tokens{1}), has_text("not a number"));
}

TEST_CASE_METHOD(Tiny, "keys or values beyond 16 bits give an error whose advice helps") {
    const std::string matrix = GENERATE("blk.0.attn_k.weight", "blk.0.attn_v.weight");
    Model large = model;
    Tensor &tensor = *std::ranges::find(large.tensors, matrix, &Tensor::name);
    tensor = with_values(tensor, [](float weight) { return weight * 0x1p18f; });
    const Tokens prompt = {1, 2, 3};
    Engine engine(large, cpu(), {.threads = 1});
    CHECK_THROWS_WITH(engine.prefill(0, prompt),
                      has_text("too large for the 16-bit cache") && has_text("-ctk q8_0"));
    Engine advised(large, cpu(), {.threads = 1, .cache_type = BP_TYPE_Q8_0});
    CHECK_NOTHROW(advised.prefill(0, prompt));
}

TEST_CASE_METHOD(Tiny, "large batches stream through a GPU that holds no layer") {
    Settings settings;
    settings.assign("mock-gpu.streams=true");
    const Registry streaming(
        settings, {.files = {plugin_path("cpu-baseline"), build_path("test/lib/mock-gpu.so")},
                   .scan_directories = false});
    const auto [prompt_size, devices] = GENERATE(table<size_t, std::vector<std::string>>({
        {15, {"cpu0"}},
        {16, {"mock0", "cpu0"}},
    }));
    Engine engine(model, choose_devices(streaming, "mock0"),
                  {.candidates = 2, .threads = 1, .gpu_layers = 0, .stream_from = 16});

    const Tokens prompt = random_tokens(prompt_size);
    CHECK(greedy_tokens(engine, prompt, 20) == greedy_tokens(alone, prompt, 20));
    CHECK(engine.device_ids() == devices);
}

TEST_CASE_METHOD(TestDevices,
                 "subgraphs have their own named ports, and load a shared weight once") {
    GraphBuilder g;
    const WeightId matrix = g.weight("matrix", {BP_TYPE_F32, 2, 2, 1});
    const ValueId once = g.matmul(g.input(2, BP_ROWS_TOKENS, "x"), matrix);
    g.output(once, "once");
    g.begin_subgraph();
    CHECK_THROWS_WITH(g.scale(once, 2), has_text("belongs to another subgraph"));
    const ValueId inner = g.matmul(g.input(2, BP_ROWS_TOKENS, "x"), matrix);
    g.output(g.matmul(inner, matrix), "twice");
    g.output(g.scale(inner, -1), "negated");

    const float elements[] = {1, 2, 3, 4};
    size_t bytes_read = 0;
    const WeightSource source{"matrix", [&](uint64_t offset, std::span<std::byte> to) {
                                  std::ranges::copy(
                                      std::as_bytes(std::span(elements)).subspan(offset, to.size()),
                                      to.begin());
                                  bytes_read += to.size();
                              }};
    Placement placement{.graph = g.graph()};
    placement.parts = partition(placement.graph, std::vector<uint32_t>(g.graph().nodes.size()));
    Pipeline pipeline(std::move(placement), {&source, 1}, cpu(), 1);

    const auto result = [&](uint32_t subgraph, const char *port) {
        const size_t index = g.graph().subgraphs[subgraph].output_index(port);
        const float x[] = {10, 1};
        const float *const inputs[] = {x};
        const int32_t token = 0;
        std::vector<float> y(2);
        float *outputs[2] = {};
        uint32_t output_rows[2] = {};
        outputs[index] = y.data();
        output_rows[index] = 1;
        pipeline.submit(subgraph, {.struct_size = sizeof(bp_step),
                                   .token_count = 1,
                                   .tokens = &token,
                                   .inputs = inputs,
                                   .output_rows = output_rows,
                                   .outputs = outputs});
        pipeline.wait();
        return y;
    };
    CHECK(result(1, "twice") == std::vector<float>{80, 172});
    CHECK(result(0, "once") == std::vector<float>{12, 34});
    CHECK(result(1, "negated") == std::vector<float>{-12, -34});
    CHECK_THROWS_WITH(result(0, "twice"), has_text("no output named 'twice'"));
    CHECK(bytes_read == sizeof elements);
}

TEST_CASE_METHOD(Tiny, "only a model that is whole on one GPU runs ahead") {
    CHECK(Engine(model, gpus(), {}).can_run_ahead());
    CHECK_FALSE(Engine(model, gpus(), {.gpu_layers = 4}).can_run_ahead());
    CHECK_FALSE(Engine(model, gpus({1024, 1024}), {}).can_run_ahead());
    CHECK_FALSE(alone.can_run_ahead());
}

TEST_CASE_METHOD(Tiny, "a model that is larger than the free memory runs from its file") {
    const TemporaryDirectory directory;
    write_gguf(model, directory / "tiny.gguf");
    std::vector<Device> devices = cpu();
    devices[0].info.memory_free = 300 << 10;
    const EngineOptions options{.batch = 8, .threads = 1};

    const Model mapped = load_model(directory / "tiny.gguf");
    const Tokens prompt = random_tokens(20);
    Engine engine(mapped, devices, options);
    check_as_alone(engine.prefill(0, prompt, Logits::all), prompt);

    const Model unmapped = load_model(directory / "tiny.gguf", {.map = false});
    CHECK_THROWS_WITH(Engine(unmapped, devices, options), has_text("cpu0 would need"));
}
