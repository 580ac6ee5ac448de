// Checks the operations that work on one row at a time, each alone.
#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "cases.hpp"

namespace backplane::check {
namespace {

// Multiplies every input by `factor`, and then adds `shift`.
auto stretch(float factor, float shift = 0) {
    return [=](Step &step) {
        for (std::vector<float> &input : step.inputs) {
            std::ranges::transform(input, input.begin(),
                                   [=](float x) { return x * factor + shift; });
        }
    };
}

void add_embed_cases(Cases &cases) {
    for (const bp_type type : weight_types) {
        const uint32_t width = is_quantized(type) ? 3 * bp_traits(type).block_length : 172;
        cases.add("embed " + type_name(type), [=](Trial &trial) {
            GraphBuilder &g = trial.builder();
            g.output(g.embed(trial.matrix(type, width, 37)));
            trial.compile();
            trial.run_every_size();
        });
        cases.add("embed by position " + type_name(type), [=](Trial &trial) {
            GraphBuilder &g = trial.builder();
            g.output(g.embed_positions(trial.matrix(type, width, 302)));
            trial.compile();
            trial.run_every_size();
        });
    }
}

// `build` makes the operation from inputs of the width that it is given.
void add_elementwise(Cases &cases, const std::string &name,
                     const std::function<ValueId(GraphBuilder &, uint32_t)> &build) {
    for (const uint32_t width : {1, 7, 172, 1027}) {
        cases.add(fmt::format("{} width {}", name, width), [=](Trial &trial) {
            GraphBuilder &g = trial.builder();
            g.output(build(g, width));
            trial.compile();
            trial.run_every_size();
        });
    }
    // These inputs are large enough for exp to overflow.
    cases.add(name + " large inputs", [=](Trial &trial) {
        GraphBuilder &g = trial.builder();
        g.output(build(g, 172));
        trial.compile();
        trial.run_every_size(stretch(60));
    });
}

void add_elementwise_cases(Cases &cases) {
    using G = GraphBuilder;
    add_elementwise(cases, "select_rows",
                    [](G &g, uint32_t n) { return g.select_rows(g.input(n)); });
    add_elementwise(cases, "slice", [](G &g, uint32_t n) { return g.slice(g.input(n + 8), 3, n); });
    add_elementwise(cases, "add", [](G &g, uint32_t n) { return g.add(g.input(n), g.input(n)); });
    add_elementwise(cases, "multiply",
                    [](G &g, uint32_t n) { return g.multiply(g.input(n), g.input(n)); });
    cases.add("add a value to itself, twice over", [](Trial &trial) {
        G &g = trial.builder();
        const ValueId x = g.input(172);
        const ValueId doubled = g.add(x, x);
        g.output(g.add(g.add(g.add(doubled, doubled), x), doubled));
        trial.compile();
        trial.run_every_size();
    });
    add_elementwise(cases, "scale", [](G &g, uint32_t n) { return g.scale(g.input(n), -1.7F); });
    add_elementwise(cases, "soft_cap", [](G &g, uint32_t n) { return g.soft_cap(g.input(n), 30); });
    add_elementwise(cases, "scale_rows",
                    [](G &g, uint32_t n) { return g.scale_rows(g.input(n), g.input(1)); });
    add_elementwise(cases, "clamped_gated_activation", [](G &g, uint32_t n) {
        return g.clamped_gated_activation(g.input(n), g.input(n), 1.5F, 1.702F);
    });

    add_elementwise(cases, "clamp", [](G &g, uint32_t n) { return g.clamp(g.input(n), -0.5F, 2); });
    add_elementwise(cases, "clamp from below",
                    [](G &g, uint32_t n) { return g.clamp(g.input(n), 0, INFINITY); });
    for (const uint32_t count : {1, 3, 4}) {
        add_elementwise(cases, fmt::format("mix_streams {},", count), [=](G &g, uint32_t n) {
            return g.mix_streams(g.input(count * n), g.input(count * n), count);
        });
        for (const bool adds : {false, true}) {
            add_elementwise(cases, fmt::format("spread_streams {}{},", count, adds ? " added" : ""),
                            [=](G &g, uint32_t n) {
                                const ValueId x = g.input(n);
                                const ValueId factors = g.input(count);
                                return g.spread_streams(x, factors,
                                                        adds ? g.input(count * n) : ValueId());
                            });
        }
    }

    std::vector<std::pair<const char *, uint32_t>> functions = {{"silu", BP_ACTIVATION_SILU},
                                                                {"gelu", BP_ACTIVATION_GELU_TANH},
                                                                {"sigmoid", BP_ACTIVATION_SIGMOID}};
    std::ranges::copy(later_activations, std::back_inserter(functions));
    for (const auto &[name, function] : functions) {
        add_elementwise(cases, fmt::format("activation {}", name),
                        [f = function](G &g, uint32_t n) { return g.activation(g.input(n), f); });
        add_elementwise(cases, fmt::format("gated_activation {}", name),
                        [f = function](G &g, uint32_t n) {
                            return g.gated_activation(g.input(n), g.input(n), f);
                        });
    }
}

void check_norm(Trial &trial, ValueId y) {
    trial.builder().output(y);
    trial.compile();
    trial.run_every_size(stretch(1, 3));
    trial.run_every_size(stretch(0.003F)); // where epsilon matters
}

void add_norm_cases(Cases &cases) {
    constexpr std::pair<uint32_t, uint32_t> shapes[] = {{1, 64}, {1, 172}, {1, 1027}, {5, 8},
                                                        {3, 80}, {4, 128}, {2, 1027}};
    for (const auto &shape : shapes) {
        const uint32_t length = shape.second;
        const uint32_t width = shape.first * length;
        const std::string name = fmt::format("{} runs of {}", shape.first, length);
        cases.add("rms_norm " + name, [=](Trial &trial) {
            GraphBuilder &g = trial.builder();
            check_norm(trial, g.rms_norm(g.input(width), trial.gain(length), 1e-5F));
        });
        if (shape.first > 1) {
            cases.add("rms_norm by groups, " + name, [=](Trial &trial) {
                GraphBuilder &g = trial.builder();
                check_norm(trial,
                           g.group_rms_norm(g.input(width), trial.gain(width), length, 1e-5F));
            });
        }
        for (const bool biased : {false, true}) {
            cases.add("layer_norm " + name + (biased ? " with bias" : ""), [=](Trial &trial) {
                GraphBuilder &g = trial.builder();
                const WeightId gain = trial.gain(length);
                const WeightId bias = biased ? trial.bias(length) : WeightId();
                check_norm(trial, g.layer_norm(g.input(width), gain, bias, 1e-5F));
            });
        }
    }
}

void add_hadamard_cases(Cases &cases) {
    constexpr std::pair<uint32_t, uint32_t> shapes[] = {{3, 2},   {9, 4},    {1, 8},   {5, 32},
                                                        {3, 128}, {5, 1024}, {2, 4096}};
    for (const auto &shape : shapes) {
        for (const std::string_view kind : {"", ", with signs", ", inverse with signs"}) {
            cases.add(fmt::format("hadamard {} runs of {}{}", shape.first, shape.second, kind),
                      [=](Trial &trial) {
                          GraphBuilder &g = trial.builder();
                          const uint32_t width = shape.first * shape.second;
                          const WeightId signs = kind.empty() ? WeightId() : trial.bias(width);
                          g.output(g.hadamard(g.input(width), shape.second, signs,
                                              kind.starts_with(", inverse")));
                          trial.compile();
                          trial.run_every_size();
                      });
        }
    }
}

void check_rope(Trial &trial, const RopeParameters &parameters, uint32_t pair_count) {
    GraphBuilder &g = trial.builder();
    g.output(g.rope(g.input(3 * parameters.head_size), trial.frequencies(pair_count), parameters));
    GraphLimits limits = Trial::default_limits;
    limits.max_pages = 2048;
    trial.compile(limits);
    trial.run_every_size();

    // Fast sines lose their accuracy at large angles.
    Sequence near;
    Sequence far = {.length = limits.max_pages * BP_PAGE_TOKENS - 9};
    trial.run(trial.step({{&far, 9}, {&near, 2}}));
}

void add_rope_cases(Cases &cases) {
    for (const uint32_t pairing : {BP_ROPE_ADJACENT, BP_ROPE_HALVES}) {
        const char *name = pairing == BP_ROPE_ADJACENT ? "adjacent" : "halves";
        for (const uint32_t size : {8, 64, 80, 128, 256}) {
            cases.add(fmt::format("rope {} head {}", name, size),
                      [=](Trial &trial) { check_rope(trial, {size, pairing}, size / 2); });
        }
        cases.add(fmt::format("rope {} scaled, on a part of the head", name),
                  [=](Trial &trial) { check_rope(trial, {80, pairing, 1.2F}, 10); });
    }
}

void check_top_k(Trial &trial, uint32_t width, uint32_t k) {
    GraphBuilder &g = trial.builder();
    g.output(g.top_k(g.input(width), k));
    trial.compile({.max_tokens = 3, .max_selected = 3, .max_pages = 1});

    const auto round_to_ties = [](Step &step) {
        std::ranges::transform(step.inputs[0], step.inputs[0].begin(),
                               [](float x) { return std::round(x); });
    };
    const auto sort_upwards = [](Step &step) { std::ranges::sort(step.inputs[0]); };
    const std::function<void(Step &)> adjustments[] = {
        stretch(3), stretch(40), stretch(1, -200), stretch(0, 1), round_to_ties, sort_upwards};

    Sequence sequence;
    for (const auto &adjust : adjustments) {
        for (const uint32_t token_count : {1, 3}) {
            Step step = trial.step({{&sequence, token_count}});
            adjust(step);
            trial.run(step);
        }
    }
}

void add_top_k_cases(Cases &cases) {
    constexpr std::pair<uint32_t, uint32_t> shapes[] = {
        {1, 1}, {7, 7}, {172, 1}, {172, 5}, {512, BP_MAX_TOP_K}, {50257, 1}, {128256, 40}};
    for (const auto &shape : shapes) {
        cases.add(fmt::format("top_k {} of {}", shape.second, shape.first),
                  [=](Trial &trial) { check_top_k(trial, shape.first, shape.second); });
    }
}

} // namespace

void add_row_cases(Cases &cases) {
    add_embed_cases(cases);
    add_elementwise_cases(cases);
    add_norm_cases(cases);
    add_hadamard_cases(cases);
    add_rope_cases(cases);
    add_top_k_cases(cases);
}

} // namespace backplane::check
