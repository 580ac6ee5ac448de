// The helpers that turn a graph into phases, and place their values in scratch memory.
#include <random>

#include "backplane/formats.hpp"
#include "backplane/scratch.hpp"
#include "model_graph.hpp"
#include "partition.hpp"
#include "testing.hpp"
#include "tiny_model.hpp"

using namespace backplane;
using namespace backplane::plugin;

namespace {

// A Llama with its top k as the only output.
Graph llama_graph() {
    ModelGraph model = build_model_graph(test::tiny_model(), 1);
    model.graph.limits = {.max_tokens = 7, .max_selected = 2};
    model.graph.outputs = {model.graph.output(top_k_port)};
    return model.graph;
}

std::string describe(const Phase &phase) {
    if (const auto *attention = std::get_if<FusedAttention>(&phase.work)) {
        std::string norms;
        for (const std::optional<bp_node> &norm : attention->head_norms) {
            norms += norm ? "norm " : "";
        }
        return norms + (attention->query_rope ? "rope " : "") +
               (attention->key_rope ? "rope " : "") + "attention";
    }
    if (const auto *linear = std::get_if<FusedLinear>(&phase.work)) {
        std::string words = linear->norm ? "norm " : "";
        for (const Projection &projection : linear->projections) {
            words += projection.clamp ? "clamped " : "";
            words += projection.gate ? "gated " : projection.activation ? "activated " : "";
            words += projection.residual != BP_NONE ? "matmul+residual " : "matmul ";
        }
        return words.substr(0, words.size() - 1);
    }
    return std::string(operation_name(std::get<bp_node>(phase.work).op)) +
           (phase.tail.residual != BP_NONE ? "+residual" : "") +
           (phase.tail.factor != 1 ? " scaled" : "");
}

std::vector<std::string> phases_of(const Graph &graph, FusionOptions options = {}) {
    std::vector<std::string> descriptions;
    std::ranges::transform(fuse(graph.view(), options), std::back_inserter(descriptions), describe);
    return descriptions;
}

// Plays the phases through: whatever is read or exported must have been written, and no later write
// may have touched its room.
void check_values_survive(const bp_graph &graph) {
    const std::vector<Phase> phases = fuse(graph);
    const ScratchLayout layout = lay_out_scratch(graph, phases);
    const auto end_of = [&](uint32_t value) {
        return layout.offsets[value] + float_bytes(graph, value);
    };

    std::set<uint32_t> intact;
    const auto write = [&](uint32_t value) {
        REQUIRE(layout.offsets[value] % ScratchLayout::kAlignment == 0);
        REQUIRE(end_of(value) <= layout.bytes);
        std::erase_if(intact, [&](uint32_t other) {
            return layout.offsets[other] < end_of(value) && layout.offsets[value] < end_of(other);
        });
        intact.insert(value);
    };
    const auto require_intact = [&](const std::vector<uint32_t> &values) {
        for (const uint32_t value : values) {
            CAPTURE(value);
            REQUIRE(intact.contains(value));
        }
    };

    std::ranges::for_each(ports(graph.inputs), write);
    for (const Phase &phase : phases) {
        require_intact(phase.reads);
        std::ranges::for_each(phase.writes, write);
        require_intact(phase.reads);
    }
    require_intact(ports(graph.outputs));
}

} // namespace

TEST_CASE("a Llama layer becomes five phases") {
    const std::vector<std::string> layer = {"norm matmul matmul matmul", "rope rope attention",
                                            "matmul+residual", "norm gated matmul",
                                            "matmul+residual"};
    std::vector<std::string> expected = {"embed"};
    for (int i = 0; i < 4; ++i) {
        expected.insert(expected.end(), layer.begin(), layer.end());
    }
    expected.insert(expected.end() - 3, 2, "select_rows");
    expected.insert(expected.end(), {"norm matmul", "top_k", "sample"});
    CHECK(phases_of(llama_graph()) == expected);
}

TEST_CASE("a value that is an output is not fused away") {
    GraphBuilder g;
    const auto weight = [&](uint32_t rows) {
        return g.weight("w", {.type = BP_TYPE_F32, .columns = 8, .rows = rows, .depth = 1});
    };
    const ValueId x = g.input(8);
    const ValueId normalized = g.layer_norm(x, weight(1), {}, 1e-5f);
    const ValueId product = g.matmul(normalized, weight(8));
    const ValueId activated = g.activation(product, BP_ACTIVATION_GELU_TANH);
    g.output(g.add(x, activated));

    const auto phases_exporting = [&](ValueId value) {
        Graph graph = g.graph();
        graph.outputs.push_back(value.index);
        return phases_of(graph);
    };
    using Phases = std::vector<std::string>;
    CHECK(phases_of(g.graph()) == Phases{"norm activated matmul+residual"});
    CHECK(phases_exporting(normalized) == Phases{"layer_norm", "activated matmul+residual"});
    CHECK(phases_exporting(product) == Phases{"norm matmul", "activation", "add"});
    CHECK(phases_exporting(activated) == Phases{"norm activated matmul", "add"});
}

TEST_CASE("experts are fused on request, and only if they have the same routing") {
    const auto phases_with = [](FusionOptions options, bool same_routing) {
        GraphBuilder g;
        const WeightId w =
            g.weight("w", {.type = BP_TYPE_F32, .columns = 8, .rows = 8, .depth = 4});
        const ValueId x = g.input(8);
        const ValueId routing = g.route_experts(g.input(4), {2});
        const ValueId other = same_routing ? routing : g.route_experts(g.input(4), {2});
        const ValueId gate = g.expert_matmul(x, routing, w, {});
        const ValueId up = g.expert_matmul(x, other, w, {});
        const ValueId gated = g.gated_activation(gate, up, BP_ACTIVATION_SILU);
        g.output(g.add(x, g.expert_sum(gated, routing, w, {})));
        return phases_of(g.graph(), options);
    };
    using Phases = std::vector<std::string>;
    CHECK(phases_with({}, true) == Phases{"route_experts", "expert_matmul", "expert_matmul",
                                          "gated_activation", "expert_sum", "add"});
    CHECK(phases_with({.experts = true}, true) ==
          Phases{"route_experts", "gated matmul", "matmul+residual"});
    CHECK(phases_with({.experts = true}, false) == Phases{"route_experts", "route_experts",
                                                          "matmul", "matmul", "gated_activation",
                                                          "matmul+residual"});
}

TEST_CASE("a clamped gate is fused on request") {
    GraphBuilder g;
    const WeightId w = g.weight("w", {.type = BP_TYPE_F32, .columns = 8, .rows = 8, .depth = 1});
    const ValueId x = g.input(8);
    const ValueId gate = g.matmul(x, w);
    g.output(g.clamped_gated_activation(gate, g.matmul(x, w), 7, 2));

    using Phases = std::vector<std::string>;
    CHECK(phases_of(g.graph()) == Phases{"matmul matmul", "clamped_gated_activation"});
    REQUIRE(phases_of(g.graph(), {.clamps = true}) == Phases{"clamped gated matmul"});
    const Projection fused =
        std::get<FusedLinear>(fuse(g.graph().view(), {.clamps = true})[0].work).projections[0];
    CHECK(fused.gate.value_or(bp_node{}).output == gate.index);
    CHECK(fused.clamp.value_or(Clamp{}).limit == 7);
    CHECK(fused.clamp.value_or(Clamp{}).slope == 2);
}

TEST_CASE("on request a norm takes the sum and the scale after it, if nothing else needs them") {
    GraphBuilder g;
    const WeightId gain = g.weight("w", {.type = BP_TYPE_F32, .columns = 8, .rows = 1, .depth = 1});
    const ValueId x = g.input(8);
    const ValueId first = g.rms_norm(x, gain, 1e-5f);
    const ValueId second = g.rms_norm(x, gain, 1e-5f);
    const ValueId sum = g.add(first, second);
    g.output(g.scale(sum, 3));

    const auto phases_exporting = [&](ValueId value) {
        Graph graph = g.graph();
        graph.outputs.push_back(value.index);
        return phases_of(graph, {.norm_tails = true});
    };
    using Phases = std::vector<std::string>;
    CHECK(phases_of(g.graph()) == Phases{"rms_norm", "rms_norm", "add", "scale"});
    CHECK(phases_exporting(first) == Phases{"rms_norm", "rms_norm+residual scaled"});
    CHECK(phases_exporting(second) == Phases{"rms_norm", "rms_norm", "add", "scale"});
    CHECK(phases_exporting(sum) == Phases{"rms_norm", "rms_norm+residual", "scale"});
}

TEST_CASE("values survive until their last use, wherever a graph is cut and whatever it exports") {
    const Graph whole = llama_graph();
    check_values_survive(whole.view());

    std::mt19937 random(3);
    for (int round = 0; round < 100; ++round) {
        CAPTURE(round);
        Graph graph = whole;
        std::vector<uint32_t> node_devices;
        uint32_t device = 0;
        for (const bp_node &node : graph.nodes) {
            node_devices.push_back(device += random() % 16 == 0);
            if (random() % 8 == 0) {
                graph.outputs.push_back(node.output);
            }
        }
        for (const Part &part : partition(graph, node_devices)) {
            check_values_survive(part.view(graph));
        }
    }
}

TEST_CASE("a chain of any length needs the room of two values") {
    GraphBuilder g;
    ValueId x = g.input(1000);
    for (int i = 0; i < 20; ++i) {
        x = g.scale(x, 2);
    }
    g.output(x);
    const bp_graph graph = g.graph().view();
    CHECK(lay_out_scratch(graph, fuse(graph)).bytes == 2 * 4096);
}

TEST_CASE("a plugin knows only the operations and the types that it names") {
    GraphBuilder builder;
    const ValueId x = builder.input(32);
    builder.add(x, builder.matmul(x, builder.weight("w", {BP_TYPE_Q4_0, 32, 32, 1})));
    const bp_graph graph = builder.graph().view();
    const bp_node &matmul = *bp_graph_node(&graph, 0);
    const bp_node &add = *bp_graph_node(&graph, 1);

    constexpr uint32_t operations[] = {BP_OP_MATMUL};
    CHECK(is_known(graph, matmul, {operations, formats::is_known}));
    CHECK_FALSE(is_known(graph, add, {operations, formats::is_known}));
    CHECK_FALSE(
        is_known(graph, matmul, {operations, [](bp_type type) { return type == BP_TYPE_F32; }}));
}

TEST_CASE("the norms of heads join attention on request, unless something else needs them") {
    const auto graph_of = [](uint32_t norm_size, bool exports_keys) {
        GraphBuilder g;
        const auto normalized = [&] {
            return g.rms_norm(g.input(16), g.weight("gain", {BP_TYPE_F32, norm_size, 1, 1}), 1e-6F);
        };
        const ValueId queries = g.rope(
            normalized(), g.weight("frequencies", {BP_TYPE_F32, 4, 1, 1}), {8, BP_ROPE_HALVES});
        const ValueId keys = normalized();
        const CacheId cache = g.cache({BP_CACHE_ATTENTION, BP_TYPE_F16, 2, 8, 1, 0});
        g.output(g.attention(queries, keys, normalized(), cache, {1}));
        if (exports_keys) {
            g.output(keys);
        }
        return g.graph();
    };
    using Phases = std::vector<std::string>;
    const Phases apart = {"rms_norm", "rms_norm", "rms_norm", "rope attention"};
    CHECK(phases_of(graph_of(8, false)) == apart);
    CHECK(phases_of(graph_of(16, false), {.head_norms = true}) == apart);
    CHECK(phases_of(graph_of(8, false), {.head_norms = true}) ==
          Phases{"norm norm norm rope attention"});
    CHECK(phases_of(graph_of(8, true), {.head_norms = true}) ==
          Phases{"rms_norm", "norm norm rope attention"});
}
