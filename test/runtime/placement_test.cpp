#include "backplane/helpers.h"
#include "backplane/memory.h"
#include "loading.hpp"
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

    std::unique_ptr<Pipeline> load(const std::vector<Device> &devices,
                                   EngineOptions options = {}) const {
        options.batch = 8;
        options.threads = 1;
        return place_and_load(graph, devices, options);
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

// Gives a device a copy of its plugin's table, for a test to change.
struct ChangedPlugin {
    explicit ChangedPlugin(Device &device) : table(*device.plugin) {
        original = device.plugin;
        device.plugin = &table;
    }

    void decline_caches_above(uint32_t tokens) {
        max_pages = pages_for(tokens);
        table.supports = [](const bp_device *device, const bp_graph *graph, const bp_node *node) {
            return original->supports(device, graph, node) &&
                   (node->cache == BP_NONE ||
                    bp_graph_cache(graph, node->cache)->page_count <= max_pages);
        };
    }

    void fail_caches_above(uint32_t tokens, bp_status status = BP_OUT_OF_MEMORY) {
        max_pages = pages_for(tokens);
        failure = status;
        failure_count = 0;
        table.create_cache = [](bp_session *session, const bp_cache_info *info, bp_cache **cache,
                                bp_error *error) {
            if (info->page_count <= max_pages) {
                return original->create_cache(session, info, cache, error);
            }
            ++failure_count;
            return bp_fail(error, failure, "no room");
        };
    }

    void report_memory(uint64_t mebibytes, uint64_t dedicated_mebibytes = 0) {
        memory = {sizeof memory, mebibytes << 20, dedicated_mebibytes << 20};
        static constexpr bp_memory_query query{
            sizeof query, [](const bp_device *, bp_memory_status *status, bp_error *) -> bp_status {
                *status = memory;
                return BP_OK;
            }};
        table.extension = [](const char *name) -> const void * {
            return std::string_view(name) == BP_EXTENSION_MEMORY ? &query : nullptr;
        };
    }

    bp_plugin table;
    static inline const bp_plugin *original;
    static inline uint32_t max_pages;
    static inline bp_status failure;
    static inline int failure_count;
    static inline bp_memory_status memory;
};

// The caches of LongModel take 2,048 tokens to a MiB.
double cache_mebibytes(uint32_t tokens) {
    return tokens / 2048.0;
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

TEST_CASE_METHOD(LongModel, "a cache can be sized for one sequence, and be shared by several") {
    // The second and third kinds of cache are sized by how many sequences may hold pages of them.
    graph.page_groups.push_back({.kind = BP_CACHE_ATTENTION, .window = 128});
    graph.page_groups.push_back({.kind = BP_CACHE_STATE});
    const uint32_t asked = GENERATE(0, 256, 65536);
    const std::vector<Device> devices = gpus({4000});
    EngineOptions options{.context = asked, .shares_cache = true};
    const Placement single = place(graph, devices, options);

    options.sequences = 8;
    options.sizes_cache_for_one = true;
    const Placement shared = place(graph, devices, options);
    CHECK(shared.graph.limits.max_sequences == 8);
    CHECK(shared.context == single.context);
    CHECK(shared.page_counts == single.page_counts);
    CHECK(shared.graph.limits.max_tokens == single.graph.limits.max_tokens);

    options.cache_tokens = 2 * context;
    CHECK(place(graph, devices, options).cache_tokens == 2 * context);
}

TEST_CASE_METHOD(LongModel, "more sequences share a step only out of memory that is to spare") {
    const auto placed = [&](uint64_t mebibytes, uint32_t wanted, uint32_t cache_tokens = 0) {
        return place(graph, gpus({mebibytes}),
                     {.context = 16384,
                      .sequences = 8,
                      .shares_cache = true,
                      .cache_tokens = cache_tokens,
                      .wanted_sequences = wanted});
    };
    CHECK(placed(4096, 600).graph.limits.max_sequences == 600);
    CHECK(placed(4096, 5000).graph.limits.max_sequences == 1024);      // half of the batch
    CHECK(placed(4096, 600, 16384).graph.limits.max_sequences == 256); // a page for each

    const Placement small = placed(40, 600);
    const Placement without = placed(40, 0);
    CHECK(small.graph.limits.max_sequences > 8);
    CHECK(small.graph.limits.max_sequences < 200);
    CHECK(small.layer_counts == without.layer_counts);
    CHECK_THAT(static_cast<double>(small.bytes[0]),
               WithinAbs(static_cast<double>(without.bytes[0]), 1 << 16));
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

TEST_CASE_METHOD(LongModel, "a cache that we size never costs a node its device") {
    const uint32_t limit = GENERATE(2048, 20480);
    const bool shares_cache = GENERATE(false, true);
    const auto [mebibytes, parts] = GENERATE(
        table<std::vector<uint64_t>, Numbers>({{{}, {0}}, {{1000}, {0}}, {{1000, 1000}, {0, 1}}}));
    std::vector<Device> devices = mebibytes.empty() ? cpu() : gpus(mebibytes);
    ChangedPlugin plugin(devices[parts.back()]);
    plugin.decline_caches_above(limit);

    const Placement placement = plan(devices, {.sequences = 4, .shares_cache = shares_cache});
    CHECK(devices_of(placement.parts) == parts);
    CHECK(placement.context == (shares_cache ? limit : limit / 4));
}

TEST_CASE_METHOD(LongModel, "a device's limit bounds a shared cache, but not what was asked for") {
    std::vector<Device> devices = gpus();
    ChangedPlugin plugin(devices[0]);
    plugin.decline_caches_above(20480);

    const Placement shared = plan(devices, {.context = 8192, .sequences = 8, .shares_cache = true});
    CHECK(shared.cache_tokens == 20480);
    CHECK(devices_of(shared.parts) == Numbers{0});

    const Placement asked = plan(devices, {.context = 32768});
    CHECK(asked.context == 32768);
    CHECK(std::ranges::count(asked.parts, 1, &Part::device) == 4);
    CHECK(plan(devices, {.gpu_layers = 1}).context > 20480); // the head has no cache
}

TEST_CASE_METHOD(LongModel, "a model is placed by the memory that its plugin says is free now") {
    std::vector<Device> devices = gpus();
    ChangedPlugin plugin(devices[0]);
    plugin.report_memory(100);
    CHECK_THAT(cache_mebibytes(plan(devices).context), WithinAbs(94, 1));
    plugin.report_memory(1000);
    CHECK(plan(devices).context == context);
}

TEST_CASE_METHOD(LongModel, "if a plugin cannot tell its free memory, live models are subtracted") {
    auto first = load(gpus());
    CHECK(first->capacity().context == context);

    // The first has left 511 of 1,024 MiB.
    const auto second = load(gpus());
    CHECK(second->device_ids() == std::vector<std::string>{"mock0"});
    CHECK_THAT(cache_mebibytes(second->capacity().context), WithinAbs(0.95 * 511 - 1, 1));
    CHECK(plan(gpus()).context < context / 16);

    first.reset();
    CHECK(plan(gpus()).context > second->capacity().context);
}

TEST_CASE_METHOD(LongModel, "memory that a model has not touched yet is lent only where needed") {
    std::vector<Device> devices = gpus();
    ChangedPlugin plugin(devices[0]);
    plugin.report_memory(40);
    const auto first = load(devices);
    CHECK_THAT(cache_mebibytes(first->capacity().context), WithinAbs(37, 1));

    const Placement second = plan(devices);
    CHECK(second.context == 8192);
    CHECK(second.layer_counts == Numbers{5, 0});
}

TEST_CASE_METHOD(LongModel, "a cache on the CPU stops growing once memory that it lent runs out") {
    std::vector<Device> devices = cpu();
    ChangedPlugin plugin(devices[0]);
    plugin.report_memory(40);
    const auto first = load(devices);
    auto second = load(devices);
    CHECK(first->can_touch_new_pages());

    plugin.report_memory(1);
    CHECK_FALSE(first->can_touch_new_pages());
    CHECK_FALSE(second->can_touch_new_pages());

    // A model that is alone has lent nothing, whatever other programs hold.
    second.reset();
    CHECK(first->can_touch_new_pages());
}

TEST_CASE_METHOD(LongModel, "the CPU tells its free memory") {
    const Device device = cpu().at(0);
    const auto *memory = device.extension<bp_memory_query>(BP_EXTENSION_MEMORY);
    REQUIRE(memory);
    bp_memory_status status{.struct_size = sizeof status};
    bp_error error{};
    REQUIRE(memory->query(device.handle, &status, &error) == BP_OK);
    CHECK(status.available > 0);
    CHECK(status.available < device.info.memory_total);
}

TEST_CASE_METHOD(LongModel, "an integrated GPU and the CPU share one budget") {
    std::vector<Device> devices = gpus();
    devices[1].info.memory_free = 100 << 20;
    CHECK(plan(devices).context == context);

    devices[0].info.kind = GENERATE(as<uint32_t>(), BP_KIND_INTEGRATED, BP_KIND_SOFTWARE);
    for (const uint32_t layers : {5, 3}) {
        const Placement placement = plan(devices, {.gpu_layers = layers});
        CHECK(placement.layer_counts == Numbers{layers, 5 - layers});
        CHECK_THAT(cache_mebibytes(placement.context), WithinAbs(94, 1));
    }
    CHECK_THROWS_WITH(plan(devices, {.context = context / 4}),
                      has_text("cpu0 with mock0, which shares its memory, would need 128 MiB"));

    // Moving layers would free nothing, so the context goes below 8,192 tokens first.
    devices[1].info.memory_free = 2 << 20;
    CHECK(plan(devices).layer_counts == Numbers{5, 0});

    devices[1].info.memory_free = 100 << 20;
    ChangedPlugin plugin(devices[0]);
    plugin.report_memory(1000, 200);
    CHECK_THAT(cache_mebibytes(plan(devices).context), WithinAbs(200 + 94, 1));
}

TEST_CASE_METHOD(LongModel, "where an allocation fails, a cache that we sized is halved") {
    std::vector<Device> devices = gpus();
    ChangedPlugin plugin(devices[0]);
    plugin.fail_caches_above(200'000);
    CHECK(load(devices)->capacity().context == 131072);

    const Capacity shared =
        load(devices, {.context = 150'016, .sequences = 4, .shares_cache = true})->capacity();
    CHECK(shared.context == 150'016);
    CHECK(shared.page_counts == Numbers{150'016 / BP_PAGE_TOKENS});

    plugin.fail_caches_above(64);
    CHECK_THROWS_WITH(load(devices), has_text("mock0 (mock-gpu) cannot make a cache: no room"));
    CHECK(plugin.failure_count == 12); // from 2^20 tokens to 2^9
    CHECK(free_memory(devices[0]).now == 1024 << 20);
}

TEST_CASE_METHOD(LongModel, "a cache that is refused while loading shrinks, if that helps") {
    using Ids = std::vector<std::string>;
    std::vector<Device> devices = gpus();
    ChangedPlugin plugin(devices[0]);
    plugin.fail_caches_above(20480, BP_UNSUPPORTED);
    const auto shrunk = load(devices);
    CHECK(shrunk->device_ids() == Ids{"mock0"});
    CHECK(shrunk->capacity().context == 16384);
    CHECK(load(devices, {.context = 32768})->device_ids() == Ids{"cpu0"});

    plugin.fail_caches_above(64, BP_UNSUPPORTED);
    const auto moved = load(devices);
    CHECK(moved->device_ids() == Ids{"cpu0"});
    CHECK(moved->capacity().context == context);
    CHECK(plugin.failure_count == 3);
}

TEST_CASE_METHOD(LongModel, "a size that was asked for, or another failure, gets no second try") {
    std::vector<Device> devices = gpus();
    ChangedPlugin plugin(devices[0]);
    const auto [options, status] = GENERATE(table<EngineOptions, bp_status>({
        {EngineOptions{.context = 8192}, BP_OUT_OF_MEMORY},
        {EngineOptions{.shares_cache = true, .cache_tokens = 8192}, BP_OUT_OF_MEMORY},
        {EngineOptions(), BP_FAILED},
    }));
    plugin.fail_caches_above(4096, status);
    CHECK_THROWS_WITH(load(devices, options), has_text("no room"));
    CHECK(plugin.failure_count == 1);
}
