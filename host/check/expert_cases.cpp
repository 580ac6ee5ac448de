// Checks routing, and the matmuls with experts. Scores are inputs wherever they leave an expert
// out: from a matmul, near ties could fall either way, and the results would have nothing in
// common.
#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "cases.hpp"
#include "reference_layers.hpp"

namespace backplane::check {
namespace {

struct Mixture {
    bp_type type = BP_TYPE_F32;
    uint32_t columns = is_quantized(type) ? std::max(96U / bp_traits(type).block_length, 1U) *
                                                bp_traits(type).block_length
                                          : 172;
    uint32_t rows = 43;
    uint32_t experts = 5;
    uint32_t chosen = 2;
    bool has_biases = false;
    uint32_t function = BP_ACTIVATION_SILU;
    bool is_gated = true;
    MatrixOptions options;
    bp_type up_type = type; // beside a gate of `type`
};

void check_routing(Trial &trial, uint32_t experts, const RoutingParameters &parameters) {
    GraphBuilder &g = trial.builder();
    g.output(g.route_experts(g.input(experts), parameters));
    trial.compile();
    trial.run_every_size();
    trial.run_every_size([](Step &step) { // ties, and scores that overflow exp
        std::ranges::transform(step.inputs[0], step.inputs[0].begin(),
                               [](float x) { return std::round(x) + 100; });
    });
}

// Ranks that f32 cannot tell apart may fall either way.
bool has_near_tie(std::vector<double> ranks) {
    std::ranges::sort(ranks);
    return std::ranges::adjacent_find(ranks, [](double a, double b) { return b - a < 3e-6; }) !=
           ranks.end();
}

struct Router {
    const char *name;
    uint32_t experts;
    RoutingParameters parameters;
    bool has_biases = false;
};

void check_general_routing(Trial &trial, Router router) {
    GraphBuilder &g = trial.builder();
    const uint32_t experts = router.experts;
    const std::vector<float> biases =
        trial.random().normal(router.has_biases ? experts : 0, 0, 0.4F);
    router.parameters.choice_biases = router.has_biases ? trial.vector(biases) : WeightId();
    router.parameters.factors = experts % 32 == 0 ? trial.gain(experts) : WeightId();
    g.output(g.route_experts(g.input(experts), router.parameters));
    trial.compile();

    const std::vector<double> exact_biases(biases.begin(), biases.end());
    const auto is_clear = [&](const std::vector<float> &scores) {
        const RoutingRanks ranks = routing_ranks(std::vector<double>(scores.begin(), scores.end()),
                                                 exact_biases, trial.graph().nodes[0]);
        return !has_near_tie(ranks.experts) && !has_near_tie(ranks.groups);
    };
    trial.run_every_size([&](Step &step) {
        for (size_t first = 0; first < step.inputs[0].size();) {
            if (const std::vector<float> scores = trial.random().normal(experts);
                is_clear(scores)) {
                std::ranges::copy(scores, &step.inputs[0][first]);
                first += experts;
            }
        }
    });
    if (!router.has_biases) { // experts and groups then tie exactly, or are far apart
        trial.run_every_size([](Step &step) {
            std::ranges::for_each(step.inputs[0],
                                  [](float &x) { x = std::min(3.0F, std::floor(std::abs(x))); });
        });
    }
}

void add_router_cases(Cases &cases) {
    const Router routers[] = {
        {"sigmoid", 8, {.count = 2, .by_sigmoid = true}},
        {"sigmoid, among all", 16, {.count = 1, .shares_among_all = true, .by_sigmoid = true}},
        {"sigmoid, biased", 64, {.count = 4, .by_sigmoid = true}, true},
        {"sigmoid, biased", 384, {.count = 8, .by_sigmoid = true}, true},
        {"sigmoid, biased, among all",
         70,
         {.count = 6, .shares_among_all = true, .by_sigmoid = true},
         true},
        {"sigmoid, biased, 4 of 8 groups",
         256,
         {.count = 8, .by_sigmoid = true, .group_count = 8, .chosen_groups = 4},
         true},
        {"sigmoid, 4 of 8 groups",
         256,
         {.count = 8, .by_sigmoid = true, .group_count = 8, .chosen_groups = 4}},
        {"sigmoid, biased, 2 of 5 groups",
         10,
         {.count = 4, .by_sigmoid = true, .group_count = 5, .chosen_groups = 2},
         true},
        {"3 of 8 groups", 160, {.count = 6, .group_count = 8, .chosen_groups = 3}},
        {"among all, 1 of 3 groups",
         21,
         {.count = 5, .shares_among_all = true, .group_count = 3, .chosen_groups = 1}},
    };
    for (const Router &router : routers) {
        cases.add(fmt::format("route_experts {} of {}, {}", router.parameters.count, router.experts,
                              router.name),
                  [=](Trial &trial) { check_general_routing(trial, router); });
    }
}

WeightId stack(Trial &trial, const Mixture &mixture, uint32_t columns, uint32_t rows) {
    MatrixOptions options = mixture.options;
    options.depth = mixture.experts;
    return trial.matrix(mixture.type, columns, rows, options);
}

WeightId biases(Trial &trial, const Mixture &mixture, uint32_t rows) {
    return mixture.has_biases ? trial.matrix(BP_TYPE_F32, rows, mixture.experts) : WeightId();
}

// The scores must be the first input.
void run_mixture(Trial &trial, ValueId y, uint32_t experts) {
    trial.builder().output(y);
    trial.compile();
    trial.run_every_size();

    // Some experts get every token, and the others none.
    Sequence sequence;
    Step step = trial.step({{&sequence, trial.fitting(Trial::default_limits.max_tokens)}});
    for (size_t i = experts; i < step.inputs[0].size(); ++i) {
        step.inputs[0][i] = step.inputs[0][i % experts];
    }
    trial.run(step);
}

void add_products(Cases &cases, const std::string &name, const Mixture &m) {
    for (const bool sums : {false, true}) {
        cases.add((sums ? "expert_sum " : "expert_matmul ") + name, [=](Trial &trial) {
            GraphBuilder &g = trial.builder();
            const ValueId routing = g.route_experts(g.input(m.experts), {m.chosen});
            const WeightId experts = stack(trial, m, m.columns, m.rows);
            const WeightId bias = biases(trial, m, m.rows);
            run_mixture(trial,
                        sums ? g.expert_sum(g.input(m.chosen * m.columns), routing, experts, bias)
                             : g.expert_matmul(g.input(m.columns), routing, experts, bias),
                        m.experts);
        });
    }
}

// As in a model's last layer, the experts get the selected rows, of which there may be none.
void check_chain(Trial &trial, const Mixture &m) {
    GraphBuilder &g = trial.builder();
    const ValueId routing = g.route_experts(g.select_rows(g.input(m.experts)), {m.chosen});
    const ValueId x = g.select_rows(g.input(m.columns));
    const ValueId h = g.rms_norm(x, trial.gain(m.columns), 1e-5F);
    const auto widen = [&](bp_type type) {
        Mixture own = m;
        own.type = type;
        const WeightId experts = stack(trial, own, m.columns, m.rows);
        return g.expert_matmul(h, routing, experts, biases(trial, m, m.rows));
    };
    const ValueId gate = widen(m.type);
    const ValueId gated = !m.is_gated ? g.activation(gate, m.function)
                          : m.has_biases
                              ? g.clamped_gated_activation(gate, widen(m.up_type), 2, 1.702F)
                              : g.gated_activation(gate, widen(m.up_type), m.function);
    const WeightId down = stack(trial, m, m.rows, m.columns);
    const ValueId y = g.add(x, g.expert_sum(gated, routing, down, biases(trial, m, m.columns)));
    const ValueId normalized = g.rms_norm(y, trial.gain(m.columns), 1e-5F);
    g.output(g.matmul(normalized, trial.matrix(m.type, m.columns, m.rows)));
    run_mixture(trial, y, m.experts);

    Sequence sequence;
    Step step = trial.step({{&sequence, 5}});
    step.selected = {};
    trial.run(step);
}

// Runs a router's matmul beside another of the same input. Every expert is chosen.
void check_router(Trial &trial, const Mixture &m, bool normalizes) {
    GraphBuilder &g = trial.builder();
    const ValueId x = g.input(m.columns);
    const ValueId h = normalizes ? g.rms_norm(x, trial.gain(m.columns), 1e-5F) : x;
    const ValueId scores =
        g.matmul(h, trial.matrix(m.type, m.columns, m.experts), trial.gain(m.experts));
    const ValueId routing = g.route_experts(scores, {m.experts});
    const ValueId wide = g.expert_matmul(x, routing, stack(trial, m, m.columns, m.rows));
    g.output(scores);
    g.output(g.matmul(h, trial.matrix(m.type, m.columns, m.rows)));
    g.output(g.expert_sum(wide, routing, stack(trial, m, m.rows, m.rows)));
    trial.compile();
    trial.run_every_size();
}

// The router and the experts read the same norm, as in most models. Every expert is chosen.
void check_shared_norm(Trial &trial, const Mixture &m) {
    GraphBuilder &g = trial.builder();
    const ValueId h = g.rms_norm(g.input(m.columns), trial.gain(m.columns), 1e-5F);
    const ValueId scores = g.matmul(h, trial.matrix(m.type, m.columns, m.experts));
    const ValueId routing = g.route_experts(scores, {m.experts});
    const ValueId wide = g.expert_matmul(h, routing, stack(trial, m, m.columns, m.rows));
    g.output(scores);
    g.output(g.expert_sum(wide, routing, stack(trial, m, m.rows, m.rows)));
    trial.compile();
    trial.run_every_size();
}

} // namespace

void add_expert_cases(Cases &cases) {
    constexpr std::pair<uint32_t, uint32_t> choices[] = {{1, 1},   {8, 2},    {60, 4},
                                                         {128, 8}, {512, 10}, {70, BP_MAX_TOP_K}};
    for (const auto &choice : choices) {
        const std::string name = fmt::format("route_experts {} of {}", choice.second, choice.first);
        cases.add(name, [=](Trial &trial) { check_routing(trial, choice.first, {choice.second}); });
        cases.add(name + ", among all and with factors", [=](Trial &trial) {
            check_routing(trial, choice.first, {choice.second, true, trial.gain(choice.first)});
        });
    }

    add_router_cases(cases);

    cases.add("chain experts iq2_xxs and iq3_xxs", [](Trial &trial) {
        check_chain(trial, {.type = BP_TYPE_IQ2_XXS, .rows = 256, .up_type = BP_TYPE_IQ3_XXS});
    });
    for (const bp_type type : weight_types) {
        add_products(cases, type_name(type), {type});
    }
    for (const uint32_t scales : {0U, uint32_t{BP_WEIGHT_ROW_SCALES}}) {
        const Mixture m{.type = BP_TYPE_FP8_128,
                        .columns = 384,
                        .rows = 256,
                        .options = {.hints = BP_WEIGHT_FP8_ACTIVATIONS | scales}};
        const std::string name =
            fmt::format("fp8_128 for FP8 activations{}", scales ? ", with row scales" : "");
        add_products(cases, name, m);
        cases.add("chain experts " + name, [=](Trial &trial) { check_chain(trial, m); });
    }
    cases.add("chain router f32, wide", [](Trial &trial) {
        check_router(trial, {.columns = 2210, .rows = 8, .experts = 19}, false);
    });
    cases.add("chain router f32, whose norm the experts share", [](Trial &trial) {
        check_shared_norm(trial, {.columns = 2210, .rows = 8, .experts = 19});
    });
    cases.add("chain router q8_0, whose norm the experts share",
              [](Trial &trial) { check_shared_norm(trial, {.type = BP_TYPE_Q8_0, .rows = 32}); });
    cases.add("chain router q8_0, after a norm",
              [](Trial &trial) { check_router(trial, {.type = BP_TYPE_Q8_0, .rows = 32}, true); });
    for (const bp_type type : {BP_TYPE_F16, BP_TYPE_Q4_0}) {
        const std::string name = type_name(type);
        add_products(cases, name + " with biases", {.type = type, .has_biases = true});
        add_products(cases, name + " 1 of 1", {.type = type, .experts = 1, .chosen = 1});
        add_products(cases, name + " 8 of 128", {.type = type, .experts = 128, .chosen = 8});
        add_products(cases, name + " large", {.type = type, .columns = 544, .rows = 601});
        add_products(cases, name + " in place",
                     {.type = type, .options = {.hints = BP_WEIGHT_KEEP_IN_PLACE}});
        add_products(cases, name + " unmapped",
                     {.type = type, .options = {.mapping = MatrixOptions::Mapping::none}});
        for (const auto &[activation, function] : later_activations) {
            for (const bool is_gated : {false, true}) {
                const Mixture m{
                    .type = type, .rows = 64, .function = function, .is_gated = is_gated};
                cases.add(fmt::format("chain experts {}, {}{}", name, is_gated ? "gated " : "",
                                      activation),
                          [=](Trial &trial) { check_chain(trial, m); });
            }
        }
        for (const bool has_biases : {false, true}) {
            cases.add("chain experts " + name + (has_biases ? " clamped, with biases" : ""),
                      [=](Trial &trial) {
                          check_chain(trial, {.type = type, .rows = 64, .has_biases = has_biases});
                      });
        }
    }
}

} // namespace backplane::check
