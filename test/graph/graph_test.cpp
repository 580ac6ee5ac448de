#include "graph.hpp"

#include "backplane/helpers.h"
#include "mock_plugins.hpp"
#include "session.hpp"
#include "testing.hpp"

using namespace backplane;
using namespace backplane::test;

namespace {

constexpr bp_weight_info two_by_two = {BP_TYPE_F32, 2, 2, 1};

WeightSource source_of(const std::vector<float> &elements) {
    return {"w", [elements](uint64_t offset, std::span<std::byte> destination) {
                std::copy_n(std::as_bytes(std::span(elements)).data() + offset, destination.size(),
                            destination.data());
            }};
}

Graph one_matmul() {
    GraphBuilder g;
    g.output(g.matmul(g.input(2), g.weight("w", two_by_two)));
    return g.finish();
}

} // namespace

TEST_CASE("the builder derives shapes and leaves unused slots empty") {
    GraphBuilder g({.max_tokens = 7});
    const WeightId table = g.weight("table", {BP_TYPE_Q8_0, 64, 100, 1});
    g.output(g.top_k(g.matmul(g.select_rows(g.embed(table)), table), 5));
    const Graph graph = g.finish();
    const bp_graph view = graph.view();

    CHECK(view.max_tokens == 7);
    REQUIRE(view.nodes.count == 4);
    const bp_node &matmul = *bp_graph_node(&view, 2);
    CHECK(matmul.inputs[0] == bp_graph_node(&view, 1)->output);
    CHECK(matmul.inputs[1] == BP_NONE);
    CHECK(matmul.weights[1] == BP_NONE);
    CHECK(matmul.cache == BP_NONE);
    CHECK(bp_graph_value(&view, matmul.output)->width == 100);
    CHECK(graph.values[graph.outputs[0]].width == 11);
    CHECK(graph.values[graph.outputs[0]].rows == BP_ROWS_SELECTED);
}

TEST_CASE("the builder names the value that does not fit") {
    GraphBuilder g;
    const ValueId x = g.input(48);
    const WeightId gain = g.weight("gain", {BP_TYPE_F32, 32, 1, 1});
    const WeightId half = g.weight("half", {BP_TYPE_F16, 48, 1, 1});
    const CacheId cache = g.cache({BP_CACHE_ATTENTION, BP_TYPE_F16, 2, 8, 1, 0});

    CHECK_THROWS_WITH(g.weight("up", {BP_TYPE_Q4_0, 172, 8, 1}), has_text("up: its rows of 172"));
    CHECK_THROWS_WITH(g.weight("up", {99, 32, 8, 1}), has_text("99"));
    CHECK_THROWS_WITH(g.matmul(x, gain), has_text("gain has 32 columns, but its input has 48"));
    CHECK_THROWS_WITH(g.matmul(x, half, gain), has_text("vector of 1"));
    CHECK_THROWS_WITH(g.rms_norm(x, gain, 0), has_text("do not divide a row of 48"));
    CHECK_THROWS_WITH(g.rms_norm(x, half, 0), has_text("f16"));
    CHECK_THROWS_WITH(g.add(x, g.select_rows(x)), has_text("selected token"));
    CHECK_THROWS_WITH(g.slice(x, 40, 9), has_text("9 elements from 40"));
    CHECK_THROWS_WITH(g.rope(x, gain, {.head_size = 0}), has_text("heads of 0"));
    CHECK_THROWS_WITH(g.rope(x, gain, {.head_size = 48}), has_text("32 pairs"));
    CHECK_THROWS_WITH(g.attention(x, x, x, cache, {}), has_text("where 16"));
    CHECK_THROWS_WITH(g.attention(x, x, {}, cache, {}), has_text("or neither"));
    CHECK_THROWS_WITH(g.top_k(x, 49), has_text("49"));
    CHECK_THROWS_WITH(g.output(x), has_text("no node"));
}

TEST_CASE("the builder keeps experts and states apart from matrices and caches") {
    GraphBuilder g;
    const ValueId x = g.input(8);
    const WeightId experts = g.weight("experts", {BP_TYPE_F32, 8, 4, 6});
    const WeightId taps = g.weight("taps", {BP_TYPE_F32, 4, 8, 1});
    const CacheId cache = g.cache({BP_CACHE_ATTENTION, BP_TYPE_F16, 3, 8, 1, 0});
    const CacheId state = g.cache({BP_CACHE_STATE, BP_TYPE_F32, 2, 8, 1, 0});

    CHECK_THROWS_WITH(g.matmul(x, experts), has_text("experts holds 6 matrices"));
    CHECK_THROWS_WITH(g.expert_matmul(x, x, experts), has_text("not the result of route_experts"));
    CHECK_THROWS_WITH(g.expert_matmul(x, g.route_experts(x, {2}), experts), has_text("among 8"));
    CHECK_THROWS_WITH(g.route_experts(x, {9}), has_text("k is 9"));
    CHECK_THROWS_WITH(g.attention(x, {}, {}, state, {}), has_text("of kind 1"));
    CHECK_THROWS_WITH(g.causal_convolution(x, taps, cache, {}), has_text("of kind 0"));
    CHECK_THROWS_WITH(g.causal_convolution(x, taps, state, {}), has_text("matrix of 3 x 8"));
    CHECK_THROWS_WITH(g.gated_delta_rule(x, x, x, state, {1, 3}), has_text("no matrix of 3 rows"));
}

TEST_CASE("the builder refuses encoder, latent and sparse attention that does not fit") {
    GraphBuilder g;
    const ValueId x = g.input(32);
    const ValueId narrow = g.input(16);
    const ValueId odd = g.input(24);
    const CacheId latent = g.cache({BP_CACHE_LATENT, BP_TYPE_F16, 1, 32, 1, 0});
    const CacheId cache = g.cache({BP_CACHE_ATTENTION, BP_TYPE_F16, 1, 32, 1, 0});

    CHECK(g.width(g.encoder_attention(x, narrow, narrow, {8})) == 32);
    CHECK_THROWS_WITH(g.encoder_attention(x, x, x, {2}), has_text("not a multiple of 4"));
    CHECK_THROWS_WITH(g.encoder_attention(x, odd, odd, {8}), has_text("not whole heads of 8"));
    CHECK_THROWS_WITH(g.encoder_attention(x, x, narrow, {8}), has_text("where 32"));

    CHECK(g.width(g.latent_attention({x, narrow, x, narrow}, latent, 1)) == 32);
    CHECK_THROWS_WITH(g.latent_attention({x, narrow, x, narrow}, cache, 1), has_text("kind 0"));
    CHECK_THROWS_WITH(g.latent_attention({x, odd, x, narrow}, latent, 1), has_text("latent of 24"));
    CHECK_THROWS_WITH(g.latent_attention({x, x, x, narrow}, latent, 1), has_text("32, not 48"));
    CHECK_THROWS_WITH(g.latent_attention({x, narrow, narrow, narrow}, latent, 1),
                      has_text("where 32"));

    const ValueId blocks = g.choose_blocks(x, x, latent, 4, 5);
    CHECK(g.width(blocks) == 5);
    CHECK_THROWS_WITH(g.choose_blocks(x, x, latent, 3, 5), has_text("5 blocks of 3"));
    CHECK_THROWS_WITH(g.choose_blocks(odd, x, latent, 4, 5), has_text("not whole heads of 32"));
    g.attention(x, x, x, cache, {.blocks = blocks});
    CHECK(g.graph().nodes.back().parameters.attention.block_size == 4);
    CHECK_THROWS_WITH(g.attention(x, x, x, cache, {.window = 9, .blocks = blocks}),
                      has_text("no window"));
    CHECK_THROWS_WITH(g.attention(x, x, x, cache, {.blocks = x}),
                      has_text("not the result of choose_blocks"));
    CHECK_THROWS_WITH(g.attention(x, x, x, cache, {.ahead = x}), has_text("where 1 for each"));
}

TEST_CASE("the builder refuses rows, routings and scans that do not fit") {
    GraphBuilder g;
    const ValueId x = g.input(24);
    const WeightId pair = g.weight("pair", {BP_TYPE_F32, 2, 1, 1});
    const WeightId whole = g.weight("whole", {BP_TYPE_F32, 24, 1, 1});
    const CacheId state = g.cache({BP_CACHE_STATE, BP_TYPE_F32, 2, 24, 1, 0});

    CHECK(g.width(g.pool_rows(x, BP_POOL_JOIN, 4)) == 96);
    CHECK_THROWS_WITH(g.pool_rows(x, BP_POOL_JOIN, 0), has_text("join 0 rows"));
    CHECK_THROWS_WITH(g.clamp(x, 1, 0), has_text("between 1 and 0"));
    CHECK_THROWS_WITH(g.hadamard(x, 16), has_text("divides a row of 24"));
    CHECK_THROWS_WITH(g.hadamard(x, 8, pair), has_text("vector of 24"));
    CHECK_THROWS_WITH(g.head_matmul(x, whole), has_text("multiple of 8 f16"));
    CHECK_THROWS_WITH(g.mix_streams(x, x, 5), has_text("not 5 streams"));
    CHECK_THROWS_WITH(g.spread_streams(x, g.input(2), x), has_text("where 48"));
    CHECK_THROWS_WITH(g.group_rms_norm(x, whole, 5, 0), has_text("whole groups of 5"));
    CHECK_THROWS_WITH(g.rope(x, pair, {.head_size = 8, .coordinates = x, .axes = pair}),
                      has_text("where 4 for each"));
    CHECK_THROWS_WITH(g.rope(x, pair, {.head_size = 8, .coordinates = g.input(2)}),
                      has_text("vector of 2 is missing"));
    CHECK_THROWS_WITH(g.route_experts(x, {.count = 2, .choice_biases = whole}),
                      has_text("needs the sigmoid"));
    CHECK_THROWS_WITH(g.route_experts(x, {.count = 4, .group_count = 8}),
                      has_text("do not hold 4 experts"));
    CHECK_THROWS_WITH(g.causal_convolution(x, pair, state, {.dilation = 3}), has_text("3 apart"));

    const ValueId steps = g.input(2);
    CHECK(g.width(g.selective_scan(g.input(20), steps, state, {1, 4, 0, pair, pair, pair})) == 12);
    CHECK_THROWS_WITH(g.selective_scan(x, steps, state, {3, 4}), has_text("not 3 equal groups"));
    CHECK_THROWS_WITH(g.selective_scan(x, steps, state, {1, 6}), has_text("matrix of 6 columns"));
    CHECK_THROWS_WITH(g.selective_scan(x, steps, state, {1, 4}), has_text("where 20"));
}

TEST_CASE("a program runs on a plugin that has no optional function") {
    MockPlugins mocks;
    mocks.add("old", BP_KIND_GPU, {{"fault", "short-table"}});
    const Registry registry = mocks.open();
    const Graph graph = one_matmul();
    const bp_graph view = graph.view();

    const Session session(registry.devices().at(0));
    const Weight weight(session, two_by_two, source_of({1, 2, 3, 4}));
    Program program(session, view, std::array{weight.handle()}, {});

    const float x[] = {10, 1};
    std::vector<float> y(2);
    const float *const inputs[] = {x};
    float *const outputs[] = {y.data()};
    const uint32_t output_rows[] = {1};
    program.submit({.struct_size = sizeof(bp_step),
                    .token_count = 1,
                    .inputs = inputs,
                    .output_rows = output_rows,
                    .outputs = outputs});
    program.wait();

    CHECK(y == std::vector<float>{12, 34});
    CHECK_FALSE(estimate_memory(session.device(), {&view, 1}));
    CHECK_THROWS_AS(Cache(session, {}), DeviceError);
}

TEST_CASE("sampling takes selected rows, and is the last node of its subgraph") {
    GraphBuilder builder;
    CHECK_THROWS_WITH(builder.sample(builder.input(8)), has_text("8 for each selected token"));
    CHECK_THROWS_WITH(builder.sample(builder.input((1 << 24) + 1, BP_ROWS_SELECTED)),
                      has_text("cannot hold the indices"));

    const ValueId logits = builder.input(8, BP_ROWS_SELECTED);
    CHECK(builder.width(builder.sample(logits)) == 4);
    CHECK_THROWS_WITH(builder.top_k(logits, 1), has_text("top_k: it follows sample"));

    builder.begin_subgraph();
    CHECK_NOTHROW(builder.sample(builder.input(8, BP_ROWS_SELECTED)));
}

TEST_CASE("a plugin's failure becomes an exception with its status, device and message") {
    MockPlugins mocks;
    mocks.add("picky", BP_KIND_GPU, {{"fault", "refuses-to-compile"}});
    const Registry registry = mocks.open();
    const Session session(registry.devices().at(0));
    const Weight weight(session, two_by_two, source_of({1, 2, 3, 4}));

    try {
        const Program program(session, one_matmul().view(), std::array{weight.handle()}, {});
        FAIL("it compiled");
    } catch (const DeviceError &error) {
        CHECK(error.status() == BP_UNSUPPORTED);
        CHECK(error.device_id() == "picky0");
        CHECK_THAT(error.what(), has_text("this graph is too odd"));
    }

    const auto fail = [](uint64_t, std::span<std::byte>) { throw std::runtime_error("disk gone"); };
    CHECK_THROWS_WITH(Weight(session, two_by_two, {"output.weight", fail}),
                      has_text("output.weight: disk gone"));
}
