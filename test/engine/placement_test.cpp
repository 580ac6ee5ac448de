#include "placement.hpp"
#include "test_devices.hpp"
#include "testing.hpp"
#include "tiny_model.hpp"

using namespace backplane;
using namespace backplane::test;

namespace {

using Numbers = std::vector<uint32_t>;

// At its full context each of the four layers has a cache of 128 MiB, and at 8,192 tokens of 1 MiB.
// The weights take 0.5 MiB in all, and the scratch of so small a batch next to nothing.
struct LongModel : TestDevices {
    Placement plan(const std::vector<Device> &devices, EngineOptions options = {}) const {
        options.batch = 8;
        return place(graph, devices, options);
    }

    static constexpr uint32_t context = 1 << 20;
    Model model = tiny_model(context);
    ModelGraph graph = build_model_graph(model, 1);
};

Numbers devices_of(const std::vector<Part> &parts) {
    Numbers devices;
    for (const Part &part : parts) {
        devices.push_back(part.device);
    }
    return devices;
}

} // namespace

TEST_CASE("a graph is cut where the device changes, and only what crosses becomes a port") {
    GraphBuilder g;
    const ValueId x =
        g.embed(g.weight("table", {.type = BP_TYPE_F32, .columns = 4, .rows = 4, .depth = 1}));
    const ValueId a = g.scale(g.scale(x, 2), 3);
    const ValueId b = g.multiply(a, a);
    const ValueId c = g.add(x, b);
    g.output(b);
    g.output(c);

    const std::vector<Part> parts = partition(g.graph(), Numbers{1, 1, 1, 0, 1});
    REQUIRE(devices_of(parts) == Numbers{1, 0, 1});
    CHECK(parts[0].nodes.size() == 3);
    CHECK(parts[0].inputs.empty());
    CHECK(parts[0].outputs == Numbers{a.index, x.index});
    CHECK(parts[1].inputs == Numbers{a.index});
    CHECK(parts[1].outputs == Numbers{b.index});
    CHECK(parts[2].inputs == Numbers{x.index, b.index});
    CHECK(parts[2].outputs == Numbers{c.index});
}

TEST_CASE_METHOD(LongModel, "a GPU with room takes every layer at the model's context") {
    const Placement placement = plan(gpus({1024}));
    CHECK(placement.context == context);
    CHECK(placement.layer_counts == Numbers{5, 0});
    CHECK(devices_of(placement.parts) == Numbers{0});
}

TEST_CASE_METHOD(LongModel, "the context shrinks before any layer leaves the GPU") {
    const Placement placement = plan(gpus({64}));
    CHECK(placement.layer_counts == Numbers{5, 0});
    const uint64_t cache_bytes = uint64_t{placement.context} * 4 * 128;
    CHECK(cache_bytes > 58 << 20);
    CHECK(cache_bytes < 63 << 20);
}

TEST_CASE_METHOD(LongModel, "at 8,192 tokens the first layers leave instead") {
    const auto [mebibytes, layers] =
        GENERATE(table<uint64_t, uint32_t>({{1, 1}, {2, 2}, {3, 3}, {4, 4}}));
    const Placement placement = plan(gpus({mebibytes}));
    CHECK(placement.context == 8192);
    CHECK(placement.layer_counts == Numbers{layers, 5 - layers});
    CHECK(devices_of(placement.parts) == Numbers{1, 0});
}

TEST_CASE_METHOD(LongModel, "a context that was asked for stays, and layers leave") {
    const Placement placement = plan(gpus({20}), {.context = 65536});
    CHECK(placement.context == 65536);
    CHECK(placement.layer_counts == Numbers{3, 2});
}

TEST_CASE_METHOD(LongModel, "every sequence has room for the whole context") {
    const Placement placement = plan(gpus({20}), {.context = 16384, .sequences = 4});
    CHECK(placement.layer_counts == Numbers{3, 2});
    CHECK(placement.graph.caches[0].page_count * BP_PAGE_TOKENS == 4 * 16384);
}

TEST_CASE_METHOD(LongModel, "a shared cache takes half of the spare memory, and moves no layer") {
    const auto cached_tokens = [&](uint64_t mebibytes, uint32_t asked = 0) {
        const Placement placement =
            plan(gpus({mebibytes}),
                 {.context = 16384, .sequences = 8, .shares_cache = true, .cache_tokens = asked});
        CHECK(placement.layer_counts == Numbers{5, 0});
        return placement.page_counts.at(0) * BP_PAGE_TOKENS;
    };
    CHECK(cached_tokens(1024) == 8 * 16384);
    CHECK(cached_tokens(1024, 20480) == 20480);

    // Of 38 MiB to give, one context takes 8, and the weights and scratch about 1.
    CHECK_THAT(cached_tokens(40) / 2048.0, WithinAbs(8 + 29 / 2.0, 0.5));
    CHECK_THROWS_WITH(cached_tokens(1024, 8192), has_text("cannot hold one context"));
}

TEST_CASE_METHOD(LongModel, "GPUs share the layers by their free memory, or as asked") {
    CHECK(plan(gpus({3000, 2000})).layer_counts == Numbers{3, 2, 0});
    CHECK(plan(gpus({3000, 2000}), {.split = {1, 4}}).layer_counts == Numbers{1, 4, 0});
    CHECK(plan(gpus({3000, 2000}), {.split = {0, 1}}).layer_counts == Numbers{0, 5, 0});
    CHECK(devices_of(plan(gpus({3000, 2000}), {.gpu_layers = 2}).parts) == Numbers{2, 0, 1});
}

TEST_CASE_METHOD(LongModel,
                 "on the CPU alone the context shrinks further, but not one that was asked for") {
    std::vector<Device> devices = cpu();
    devices[0].info.memory_free = 2 << 20;
    const uint32_t chosen = plan(devices).context;
    CHECK(chosen > 2048);
    CHECK(chosen < 3072);
    CHECK_THROWS_WITH(plan(devices, {.context = 8192}), has_text("cpu0 would need 4 MiB"));
}
