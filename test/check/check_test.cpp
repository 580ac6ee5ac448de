// The reference against results worked out on paper, and the check against plugins that are wrong.
#include <cmath>
#include <numbers>

#include "check_step.hpp"
#include "conformance.hpp"
#include "judge.hpp"
#include "mock_plugins.hpp"
#include "random_data.hpp"
#include "reference.hpp"
#include "reference_sampling.hpp"
#include "testing.hpp"

using namespace backplane;
using namespace backplane::check;
using namespace backplane::test;

namespace {

// One graph and one sequence, which starts at position 0 of page 0.
struct Worksheet {
    ValueId input(uint32_t width, const std::vector<float> &elements) {
        step.inputs.push_back(elements);
        step.tokens.resize(elements.size() / width);
        return g.input(width);
    }

    WeightId weight(uint32_t columns, const std::vector<float> &elements, uint32_t depth = 1) {
        const auto rows = static_cast<uint32_t>(elements.size() / columns / depth);
        const bp_weight_info info = {BP_TYPE_F32, columns, rows, depth};
        const WeightId id = g.weight("w", info);
        reference.set_weight(id.index, info, std::as_bytes(std::span(elements)));
        return id;
    }

    void expect(ValueId value, const std::vector<double> &expected) {
        const Matrix actual = reference.run(g.graph(), LentStep(step).view())[value.index];
        REQUIRE(actual.elements.size() == expected.size());
        for (size_t i = 0; i < expected.size(); ++i) {
            CHECK_THAT(actual.elements[i], WithinAbs(expected[i], 1e-6));
        }
    }

    GraphBuilder g;
    Reference reference;
    Step step = {.sequence_count = 1,
                 .page_stride = 1,
                 .positions = {0, 1, 2},
                 .sequences = {0, 0, 0},
                 .page_tables = {0}};
};

std::vector<CaseResult> check_mock(const std::string &fault, const std::string &filter) {
    MockPlugins mocks;
    mocks.add("mock", BP_KIND_ACCELERATOR, {{"fault", fault}});
    const Registry registry = mocks.open();
    std::vector<CaseResult> results;
    run_conformance(registry.devices().at(0), {filter},
                    [&](const CaseResult &result) { results.push_back(result); });
    REQUIRE_FALSE(results.empty());
    return results;
}

// Returns the runs side by side, each filled up with zeros to `size` elements.
std::vector<float> padded(size_t size, const std::vector<std::vector<float>> &runs) {
    std::vector<float> elements(size * runs.size());
    for (size_t i = 0; i < runs.size(); ++i) {
        std::ranges::copy(runs[i], &elements[i * size]);
    }
    return elements;
}

const float ln3 = std::log(3.0F);

} // namespace

TEST_CASE_METHOD(Worksheet, "the reference moves rows and elements") {
    step.tokens = {2, 0};
    step.selected = {1, 1, 0};
    const WeightId table = weight(2, {1, 2, 3, 4, 5, 6});
    expect(g.embed(table), {5, 6, 1, 2});
    expect(g.embed_positions(table), {1, 2, 3, 4});
    expect(g.slice(g.select_rows(g.embed(table)), 1, 1), {2, 2, 6});
}

TEST_CASE_METHOD(Worksheet, "the reference computes element by element") {
    const ValueId a = input(2, {1, -2});
    const ValueId b = input(2, {3, 5});
    const ValueId c = input(2, {ln3, 0});
    expect(g.add(a, b), {4, 3});
    expect(g.multiply(a, b), {3, -10});
    expect(g.scale(a, 0.5F), {0.5, -1});
    expect(g.soft_cap(g.scale(c, 2), 2), {1.6, 0}); // tanh(ln 3) = 4/5
    expect(g.activation(c, BP_ACTIVATION_SIGMOID), {0.75, 0.5});
    expect(g.gated_activation(c, b, BP_ACTIVATION_SILU), {0.75 * ln3 * 3, 0});
    expect(g.activation(a, BP_ACTIVATION_GELU_TANH), {0.8411920, -0.0454023});
    expect(g.scale_rows(a, g.slice(b, 1, 1)), {5, -10});
    expect(g.clamped_gated_activation(b, a, 1, ln3), {1.5, 0});
}

TEST_CASE_METHOD(Worksheet, "the reference normalises each run, and multiplies by rows") {
    const ValueId x = input(4, {1, 7, -5, 5});
    const WeightId gain = weight(2, {1, 2});
    const WeightId bias = weight(2, {10, 20});
    expect(g.rms_norm(x, gain, 0), {0.2, 2.8, -1, 2});
    expect(g.rms_norm(x, gain, 75), {0.1, 1.4, -0.5, 1});
    expect(g.layer_norm(x, gain, bias, 0), {9, 22, 9, 22});
    expect(g.matmul(x, weight(4, {1, 1, 1, 1, 0, 1, 2, 0}), bias), {18, 17});
}

TEST_CASE_METHOD(Worksheet, "the reference turns pairs by their position") {
    step.positions = {2};
    const ValueId x = input(5, {1, 2, 3, 4, 5});
    const WeightId frequencies = weight(2, {std::numbers::pi_v<float> / 4, 0});
    expect(g.rope(x, frequencies, {5, BP_ROPE_ADJACENT}), {-2, 1, 3, 4, 5});
    expect(g.rope(x, frequencies, {5, BP_ROPE_HALVES, 2}), {-6, 4, 2, 8, 5});
}

TEST_CASE_METHOD(Worksheet, "the reference attends causally, in groups") {
    // Two cache heads of size 1. The first query head of each group sees scores of 0 and ln 3, and
    // the second sees 0 and 0.
    const ValueId q = input(4, {1, 0, 1, 0, 1, 0, 1, 0});
    const ValueId k = input(2, {0, 0, 2 * ln3, 2 * ln3});
    const ValueId v = input(2, {4, 40, 8, 80});
    const CacheId cache = g.cache({BP_CACHE_ATTENTION, BP_TYPE_F16, 2, 1, 1, 0});
    expect(g.attention(q, k, v, cache, {.scale = 0.5F}), {4, 4, 40, 40, 7, 6, 70, 60});
    expect(g.attention(q, {}, {}, cache, {.window = 1}), {4, 4, 40, 40, 8, 8, 80, 80});
    expect(g.attention(q, {}, {}, cache, {.scale = 100, .soft_cap = ln3}),
           {4, 4, 40, 40, 7, 6, 70, 60});
    expect(g.attention(q, {}, {}, cache, {.scale = 0.5F, .sinks = weight(4, {0, 0, 0, ln3})}),
           {2, 2, 20, 10, 5.6, 4, 56, 24});
}

TEST_CASE_METHOD(Worksheet, "the reference puts the lower index first among equals") {
    expect(g.top_k(input(4, {0, ln3, 0, ln3}), 3), {1, 3, 0, ln3, ln3, 0, std::log(8.0)});
}

TEST_CASE_METHOD(Worksheet, "the reference routes to experts, and weighs their results") {
    const ValueId scores = input(3, {0, 0, ln3});
    const ValueId routing = g.route_experts(scores, {2});
    expect(routing, {2, 0, 0.75, 0.25});
    expect(g.route_experts(scores, {2, true, weight(3, {10, 1, 2})}), {2, 0, 1.2, 2});

    const WeightId experts = weight(2, {1, 2, 3, 4, 5, 6}, 3);
    const WeightId biases = weight(1, {100, 200, 300});
    expect(g.expert_matmul(input(2, {1, 1}), routing, experts, biases), {311, 103});
    expect(g.expert_sum(input(4, {4, 0, 0, 2}), routing, experts), {0.75 * 20 + 0.25 * 4});
}

TEST_CASE_METHOD(Worksheet, "the reference convolves over earlier positions") {
    const CacheId state = g.cache({BP_CACHE_STATE, BP_TYPE_F32, 2, 1, 1, 0});
    expect(g.causal_convolution(input(1, {1, 2, 3}), weight(3, {100, 10, 1}), state, {}),
           {1, 12, 123});
}

TEST_CASE_METHOD(Worksheet, "the reference's delta rule fades, and corrects what it recalls") {
    // Each token halves the state and writes half of its error: 4, and then 2 + (10 - 2) / 2.
    const ValueId x = input(3, {5, 3, 8, -2, 7, 10});
    const ValueId zeros = input(1, {0, 0});
    const CacheId state = g.cache({BP_CACHE_STATE, BP_TYPE_F32, 1, 1, 1, 0});
    expect(g.gated_delta_rule(x, zeros, zeros, state,
                              {.key_heads = 1,
                               .key_size = 1,
                               .decay_rates = weight(1, {-1}),
                               .step_biases = weight(1, {0})}),
           {4, -6});
}

TEST_CASE_METHOD(Worksheet, "the reference has exact GELU, squared ReLU, the root and the clamp") {
    const ValueId a = input(3, {1, -2, 3});
    // The normal distribution reaches 0.8413447 at 1, 0.0227501 at -2 and 0.9986501 at 3.
    expect(g.activation(a, BP_ACTIVATION_GELU), {0.8413447, -0.0455003, 2.9959503});
    expect(g.activation(a, BP_ACTIVATION_SQUARED_RELU), {1, 0, 9});
    expect(g.activation(input(3, {ln3 * ln3, -ln3 * ln3, 0}), BP_ACTIVATION_SIGMOID_ROOT),
           {0.75, 0.25, 0.5});
    expect(g.clamp(a, -1, 2), {1, -1, 2});
}

TEST_CASE_METHOD(Worksheet, "the reference norms by groups, and turns by coordinates") {
    const ValueId x = input(4, {1, 7, -5, 5});
    expect(g.group_rms_norm(x, weight(4, {1, 2, 3, 4}), 2, 0), {0.2, 2.8, -3, 4});

    // The first pair takes a quarter turn from the second coordinate, and the other half a turn.
    const float quarter = std::numbers::pi_v<float> / 2;
    expect(g.rope(x, weight(2, {quarter, quarter}),
                  {4, BP_ROPE_ADJACENT, 0.5F, input(2, {2, 1}), weight(2, {1, 0})}),
           {-3.5, 0.5, 2.5, -2.5});
}

TEST_CASE_METHOD(Worksheet, "the reference's Hadamard matrix has the signs of its definition") {
    const ValueId x = input(4, {1, 2, 4, 8});
    const WeightId signs = weight(4, {1, -1, 1, 1});
    expect(g.hadamard(x, 4), {7.5, -2.5, -4.5, 1.5});
    expect(g.hadamard(x, 4, signs), {5.5, -0.5, -6.5, 3.5});
    expect(g.hadamard(x, 4, signs, true), {7.5, 2.5, -4.5, 1.5});
    const double root = std::numbers::sqrt2;
    expect(g.hadamard(x, 2), {3 / root, -1 / root, 12 / root, -4 / root});
}

TEST_CASE_METHOD(Worksheet, "the reference mixes and spreads streams") {
    const ValueId streams = input(4, {1, 2, 3, 4});
    expect(g.mix_streams(streams, input(4, {10, 20, 30, 40}), 2), {50, 100});
    const ValueId x = input(2, {1, -1});
    const ValueId factors = input(2, {10, 100});
    expect(g.spread_streams(x, factors), {10, -10, 100, -100});
    expect(g.spread_streams(x, factors, streams), {11, -8, 103, -96});
}

TEST_CASE_METHOD(Worksheet, "the reference pools within a sequence") {
    step.sequences = {0, 0, 0, 1, 1};
    step.selected = {3, 0};
    const ValueId x = input(1, {1, 2, 6, 10, 20});
    expect(g.pool_rows(x, BP_POOL_MEAN, 0), {15, 3});
    expect(g.pool_rows(x, BP_POOL_MEAN, 2), {15, 1.5});
    expect(g.pool_rows(x, BP_POOL_JOIN, 2), {10, 20, 1, 2});
}

TEST_CASE_METHOD(Worksheet, "the reference gives each head its own matrix") {
    const bp_weight_info info = {BP_TYPE_F16, 8, 1, 2};
    std::vector<bp_f16> halves(16);
    halves[0] = halves[9] = 0x4000; // 2, in column 0 of the first head and column 1 of the second
    const WeightId matrices = g.weight("heads", info);
    reference.set_weight(matrices.index, info, std::as_bytes(std::span(halves)));
    expect(g.head_matmul(input(16, padded(8, {{1, 2}, {3, 4}})), matrices), {2, 8});
}

TEST_CASE_METHOD(Worksheet, "the reference attends both ways, within a sequence and a window") {
    step.sequences = {0, 0, 0, 1};
    const ValueId q = input(4, padded(4, {{2}, {0}, {2}, {2}}));
    const ValueId k = input(4, padded(4, {{0}, {ln3}, {0}, {0}}));
    const ValueId v = input(4, padded(4, {{5}, {10}, {15}, {7}}));
    const auto first_column = [&](uint32_t window) {
        return g.slice(g.encoder_attention(q, k, v, {4, 0.5F, window}), 0, 1);
    };
    expect(first_column(0), {10, 10, 10, 7});
    expect(first_column(2), {8.75, 10, 11.25, 7});
}

TEST_CASE_METHOD(Worksheet, "the reference lets a token see ahead") {
    const ValueId zeros = input(1, {0, 0, 0});
    const ValueId v = input(1, {3, 5, 10});
    const ValueId ahead = input(1, {0, 1, 0});
    const CacheId cache = g.cache({BP_CACHE_ATTENTION, BP_TYPE_F16, 1, 1, 1, 0});
    expect(g.attention(zeros, zeros, v, cache, {.ahead = ahead}), {3, 6, 6});
    expect(g.attention(zeros, zeros, v, cache, {.window = 1, .ahead = ahead}), {3, 7.5, 10});
}

TEST_CASE_METHOD(Worksheet, "the reference's latent attention adds both parts of a score") {
    // For the second token, the first head's scores are 0 and ln 3, and the other's ln 3 and 0.
    const LatentAttentionInputs inputs = {
        input(32, padded(16, {{}, {}, {0, 2 * ln3}, {}})), input(16, padded(16, {{4, 0}, {8, 1}})),
        input(32, padded(16, {{}, {}, {}, {2 * ln3}})), input(16, padded(16, {{1}, {0}}))};
    const ValueId y =
        g.latent_attention(inputs, g.cache({BP_CACHE_LATENT, BP_TYPE_F16, 1, 32, 1, 0}), 0.5F);
    expect(g.slice(y, 0, 2), {4, 0, 7, 0.75});
    expect(g.slice(y, 16, 2), {4, 0, 5, 0.25});
}

TEST_CASE_METHOD(Worksheet, "the reference attends to chosen blocks and the unfinished one") {
    // The blocks of two have the keys 1, -3 and 3. The heads, 1 and -1, score each by its size.
    step.positions = {0, 1, 2, 3, 4, 5};
    step.sequences.resize(6);
    std::vector<float> queries;
    for (int token = 0; token < 6; ++token) {
        std::ranges::copy(padded(16, {{1}, {-1}}), std::back_inserter(queries));
    }
    const ValueId q = input(32, queries);
    const ValueId keys = input(16, padded(16, {{9}, {1}, {9}, {-3}, {9}, {3}}));
    const auto choose = [&](uint32_t count) {
        return g.choose_blocks(q, keys, g.cache({BP_CACHE_LATENT, BP_TYPE_F16, 1, 16, 1, 0}), 2,
                               count);
    };
    const ValueId best = choose(1);
    expect(best, {-1, 0, 0, 1, 1, 1});
    expect(choose(2), {-1, -1, 0, -1, 0, -1, 0, 1, 0, 1, 1, 2});

    const ValueId zeros = input(1, std::vector<float>(6));
    const CacheId cache = g.cache({BP_CACHE_ATTENTION, BP_TYPE_F16, 1, 1, 1, 0});
    expect(g.attention(zeros, zeros, input(1, {1, 3, 5, 7, 12, 100}), cache, {.blocks = best}),
           {1, 2, 3, 6, 8, 6});
}

TEST_CASE("an indexer may differ from the reference only among near ties") {
    const auto is_adopted = [](const std::vector<float> &chosen) {
        const BlockScores scores = {{100, 50, 49.9, 50, 49}};
        Matrix exact = choose_blocks(scores, 2);
        adopt_near_ties(chosen, scores, exact);
        return std::ranges::equal(exact.elements, chosen);
    };
    CHECK(is_adopted({0, 1}));
    CHECK(is_adopted({0, 2}));
    CHECK_FALSE(is_adopted({0, 3})); // an exact tie goes to the lower block
    CHECK_FALSE(is_adopted({0, 4}));
    CHECK_FALSE(is_adopted({1, 3}));
    CHECK_FALSE(is_adopted({2, 0}));
    CHECK_FALSE(is_adopted({0, 5}));
}

TEST_CASE_METHOD(Worksheet, "the reference routes by sigmoids, biases and groups") {
    // The weights are 0.9, 0.1, 0.75 and 0.5, and exp gives 9, 1/9, 3 and 1.
    const ValueId scores = input(4, {2 * ln3, -2 * ln3, ln3, 0});
    expect(g.route_experts(scores, {.count = 2, .shares_among_all = true, .by_sigmoid = true}),
           {0, 2, 0.9, 0.75});
    expect(g.route_experts(
               scores, {.count = 2, .by_sigmoid = true, .choice_biases = weight(4, {0, 1, 0, 0})}),
           {1, 0, 0.1, 0.9});
    expect(g.route_experts(scores, {.count = 2, .by_sigmoid = true, .group_count = 2}),
           {2, 3, 0.6, 0.4});
    expect(g.route_experts(scores, {.count = 2, .group_count = 2}), {0, 1, 81 / 82.0, 1 / 82.0});
    expect(g.route_experts(scores, {.count = 1, .shares_among_all = true, .group_count = 2}),
           {0, 81 / 118.0});
}

TEST_CASE_METHOD(Worksheet, "the reference's convolution has a bias, and taps that lie apart") {
    const CacheId state = g.cache({BP_CACHE_STATE, BP_TYPE_F32, 2, 1, 1, 0});
    expect(g.causal_convolution(input(1, {1, 2, 3}), weight(2, {10, 1}), state,
                                {.biases = weight(1, {100}), .dilation = 2}),
           {101, 102, 113});
}

TEST_CASE_METHOD(Worksheet, "the reference's scan fades, writes along B and reads along C") {
    // Each step is 2 and halves the state: (2, 4, 0, 0), and then (1, 2, 0, 0) + (0, 6, 0, 0).
    const ValueId x = input(9, {1, 1, 2, 0, 0, 1, 0, 0, 0, 3, 0, 1, 0, 0, 1, 0.5F, 0, 0});
    const CacheId state = g.cache({BP_CACHE_STATE, BP_TYPE_F32, 1, 4, 1, 0});
    expect(g.selective_scan(x, input(1, {-5, std::log(std::exp(2.0F) - 1) - 1}), state,
                            {.groups = 1,
                             .state_size = 4,
                             .least_step = 2,
                             .decay_rates = weight(1, {-std::numbers::ln2_v<float> / 2}),
                             .step_biases = weight(1, {1}),
                             .skips = weight(1, {10})}),
           {2 + 10, 5 + 30});
}

TEST_CASE("the reference samples in the order of rank, after each filter") {
    // The tokens rank as 1, 3, 0, 2, with chances of 0.4, 0.3, 0.2 and 0.1.
    Matrix logits(1, 4);
    logits.elements = {std::log(2.0), std::log(4.0), 0, std::log(3.0)};
    const auto chances = [&](const Sampling &sampling, const std::vector<double> &expected) {
        const std::vector<double> actual = probabilities(logits.row(0), sampling.view());
        for (size_t token = 0; token < 4; ++token) {
            CHECK_THAT(actual[token], WithinAbs(expected[token], 1e-6));
        }
    };
    chances({{.temperature = 1, .top_p = 1}}, {0.2, 0.4, 0.1, 0.3});
    chances({{.temperature = 0.5F, .top_k = 2, .top_p = 1}}, {0, 0.64, 0, 0.36});
    chances({{.temperature = 0.5F, .top_p = 0.65F}}, {0, 0.64, 0, 0.36});
    chances({{.temperature = 1, .top_k = 2, .top_p = 0.55F}}, {0, 1, 0, 0});
    chances({{.temperature = 1, .top_p = 1, .min_p = 0.4F}}, {2 / 9.0, 4 / 9.0, 0, 3 / 9.0});
    chances({{.temperature = 1, .top_p = 1}, {{1, 0, 2, 0}, {2, -ln3, 2, -3 * ln3}}, {0b0111}},
            {2 / 7.0, 2 / 7.0, 3 / 7.0, 0});

    const auto row_for = [&](const Sampling &sampling) {
        return sample(logits, std::array{sampling.view()}).elements;
    };
    for (const auto &[draw, token] : {std::pair(0.39F, 1), {0.41F, 3}, {0.89F, 0}, {0.91F, 2}}) {
        const std::vector<double> row = row_for({{.temperature = 1, .top_p = 1, .draw = draw}});
        CHECK(row[0] == token);
        CHECK(row[1] == logits.elements[token]);
        CHECK_THAT(row[2], WithinAbs(std::log(10.0), 1e-9));
        CHECK(row[3] == 1);
    }
    CHECK(row_for({{.temperature = 1, .top_p = 0.3F}})[3] == 0);
    CHECK(row_for({})[3] == 0);
    CHECK(row_for({{.draw = 0.9F}, {{1, -INFINITY, 1, 0}}})[0] == 3);
    CHECK(std::isnan(row_for({{}, {}, {0}})[1]));
}

TEST_CASE("a sampled token may differ from the reference's only within the tolerance") {
    const std::vector<double> equal(4);
    const auto allowed = [&](float top_p, float draw) {
        std::vector<uint32_t> tokens = {0, 1, 2, 3};
        std::erase_if(tokens, [&](uint32_t token) {
            return !may_choose(equal, {.temperature = 1, .top_p = top_p, .draw = draw}, token,
                               true);
        });
        return tokens;
    };
    CHECK(allowed(1, 0.50005F) == std::vector<uint32_t>{1, 2});
    CHECK(allowed(1, 0.5002F) == std::vector<uint32_t>{2});
    CHECK(allowed(0.5F, 0.9F) == std::vector<uint32_t>{1, 2});
    CHECK(allowed(0.4998F, 0.9F) == std::vector<uint32_t>{1});
    CHECK(may_choose(equal, {.temperature = 1, .top_p = 0.25005F}, 0, false));
    CHECK_FALSE(may_choose(equal, {.temperature = 1, .top_p = 0.2502F}, 0, false));
    CHECK_FALSE(may_choose(equal, {.temperature = 1, .top_p = 0.2498F}, 0, true));
}

TEST_CASE("random weights of every type have the size that keeps a matmul's output near 1") {
    for (const bp_type type : weight_types) {
        INFO(bp_traits(type).name);
        const bp_weight_info info = {type, 1024, 256, 1};
        Random random("seed");
        Worksheet sheet;
        sheet.reference.set_weight(0, info, random.matrix(info));
        sheet.g.matmul(sheet.input(1024, random.normal(1024)), sheet.g.weight("w", info));

        const Matrix y = sheet.reference.run(sheet.g.graph(), LentStep(sheet.step).view()).back();
        double squares = 0;
        for (const double element : y.elements) {
            squares += element * element;
        }
        CHECK_THAT(std::sqrt(squares / 256), WithinAbs(1, 0.25));
    }
}

TEST_CASE("a value's tolerance comes from the nodes that lead to it") {
    GraphBuilder g;
    const ValueId x = g.input(32);
    const ValueId exact = g.matmul(x, g.weight("float", {BP_TYPE_F16, 32, 32, 1}));
    const WeightId quantized = g.weight("quantized", {BP_TYPE_Q4_0, 32, 32, 1});
    const ValueId alone = g.matmul(x, quantized);
    const ValueId chained = g.matmul(exact, quantized);

    CHECK_THAT(tolerance(g.graph(), alone.index), WithinRel(BP_TOLERANCE_QUANTIZED_MATMUL));
    CHECK_THAT(tolerance(g.graph(), chained.index),
               WithinRel(std::hypot(BP_TOLERANCE_FLOAT_MATMUL, BP_TOLERANCE_QUANTIZED_MATMUL)));
}

TEST_CASE_METHOD(Worksheet, "top-k of an input must have the exact indices") {
    const ValueId best = g.top_k(input(3, {1, 1, -100}), 1);
    const std::vector<Matrix> exact = reference.run(g.graph(), LentStep(step).view());
    const float total = 1 + std::numbers::ln2_v<float>;
    Judge judge(g.graph(), best.index);

    judge.compare(std::array{0.0F, 1.0F, total}, exact, "the step");
    CHECK(judge.finish() < 1);
    CHECK_THROWS_WITH(judge.compare(std::array{1.0F, 1.0F, total}, exact, "the step"),
                      has_text("index 1, not 0"));
}

TEST_CASE("the check catches wrong arithmetic and broken promises") {
    const std::pair<const char *, const char *> faults[] = {
        {"one-percent-off", "the error is 1.00e-02"},
        {"one-element-off", "row 32 of a step of 33 tokens"},
        {"gives-nan", "not finite"},
        {"writes-too-far", "past the 1 rows"},
        {"fails-steps", "fell off the bus"},
    };
    for (const auto &[fault, reason] : faults) {
        INFO(fault);
        const CaseResult result = check_mock(fault, "matmul f32 64 x 172").at(0);
        CHECK(result.outcome == Outcome::failed);
        CHECK_THAT(result.reason, has_text(reason));
    }
}

TEST_CASE("rows too short to judge alone are judged together") {
    CHECK(check_mock("", "matmul f32 515 x 1").at(0).outcome == Outcome::passed);
    CHECK_THAT(check_mock("one-percent-off", "matmul f32 515 x 1").at(0).reason,
               has_text("all rows together"));
}

TEST_CASE("what a plugin declines is unsupported, not failed") {
    CHECK(check_mock("", "rms_norm").at(0).outcome == Outcome::unsupported);
    CHECK(check_mock("refuses-to-compile", "matmul f32 7").at(0).outcome == Outcome::unsupported);
}

TEST_CASE("no step of a check is longer than the device allows") {
    const Registry registry(Settings(),
                            {.files = {plugin_path("cpu-baseline")}, .scan_directories = false});
    static const bp_plugin *cpu = nullptr;
    static uint32_t longest = 0;
    Device device = registry.devices().at(0);
    bp_plugin table = *(cpu = device.plugin);
    table.submit = [](bp_program *program, const bp_step *step, bp_error *error) {
        longest = std::max(longest, step->token_count);
        return cpu->submit(program, step, error);
    };
    device.plugin = &table;
    device.info.max_step_tokens = 24;
    const auto result_of = [&](const std::string &name) {
        return device_cases({.name = name}).at(0).run(device, 1);
    };
    CHECK(result_of("attention sinks").outcome == Outcome::passed);
    CHECK(result_of("claim invariant_tokens").outcome == Outcome::passed);
    CHECK(result_of("lifetime a program is destroyed before its wait").outcome == Outcome::passed);
    CHECK_THAT(result_of("attention long context").reason, has_text("max_step_tokens"));
    CHECK(longest == 24);
}

TEST_CASE("experts are checked on a device that cannot route") {
    const Registry registry(Settings(),
                            {.files = {plugin_path("cpu-baseline")}, .scan_directories = false});
    static const bp_plugin *cpu = nullptr;
    Device device = registry.devices().at(0);
    bp_plugin table = *(cpu = device.plugin);
    table.supports = [](const bp_device *own, const bp_graph *graph, const bp_node *node) {
        return node->op != BP_OP_ROUTE_EXPERTS && cpu->supports(own, graph, node);
    };
    device.plugin = &table;
    const auto outcome_of = [&](const std::string &name) {
        return device_cases({.name = name}).at(0).run(device, 1).outcome;
    };
    CHECK(outcome_of("expert_sum q4_0") == Outcome::passed);
    CHECK(outcome_of("route_experts 2 of 8") == Outcome::unsupported);
}
