// Checks the operations that keep a state for each sequence.
#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "cases.hpp"

namespace backplane::check {
namespace {

struct DeltaShape {
    uint32_t key_heads;
    uint32_t heads;
    uint32_t key_size;
    uint32_t value_size;
    uint32_t order = BP_HEADS_GROUPED;

    uint32_t width() const { return 2 * key_heads * key_size + heads * value_size; }
};

struct ScanShape {
    uint32_t groups;
    uint32_t heads;
    uint32_t head_size;
    uint32_t state_size;
    float least_step = 0;

    uint32_t width() const { return heads * head_size + 2 * groups * state_size; }
};

ValueId convolve(Trial &trial, ValueId x, uint32_t taps, const ConvolutionParameters &parameters) {
    const uint32_t width = trial.builder().width(x);
    const WeightId weights = trial.matrix(BP_TYPE_F32, taps, width);
    return trial.builder().causal_convolution(
        x, weights, trial.state((taps - 1) * parameters.dilation, width), parameters);
}

// The heads range from those that remember hundreds of tokens to those that forget at once.
WeightId decay_rates(Trial &trial, uint32_t heads) {
    std::vector<float> rates(heads);
    for (uint32_t head = 0; head < heads; ++head) {
        rates[head] = -0.003F * std::pow(20.0F, static_cast<float>(head % 4));
    }
    return trial.vector(rates);
}

ValueId scan(Trial &trial, ValueId x, ValueId steps, const ScanShape &shape) {
    return trial.builder().selective_scan(
        x, steps, trial.state(shape.heads, shape.head_size * shape.state_size),
        {.groups = shape.groups,
         .state_size = shape.state_size,
         .least_step = shape.least_step,
         .decay_rates = decay_rates(trial, shape.heads),
         .step_biases = trial.bias(shape.heads),
         .skips = trial.vector(trial.random().normal(shape.heads, 0, 4))});
}

// Its inputs are x, B and C, and then the steps.
ValueId scan_of_inputs(Trial &trial, const ScanShape &shape) {
    const ValueId x = trial.builder().input(shape.width());
    return scan(trial, x, trial.builder().input(shape.heads), shape);
}

ValueId delta_rule(Trial &trial, ValueId x, const DeltaShape &shape) {
    GraphBuilder &g = trial.builder();
    const ValueId steps = g.input(shape.heads);
    const ValueId strengths = g.input(shape.heads);
    return g.gated_delta_rule(x, steps, strengths,
                              trial.state(shape.heads, shape.key_size * shape.value_size),
                              {.key_heads = shape.key_heads,
                               .key_size = shape.key_size,
                               .order = shape.order,
                               .epsilon = 1e-6F,
                               .decay_rates = decay_rates(trial, shape.heads),
                               .step_biases = trial.bias(shape.heads)});
}

void run_recurrent(Trial &trial, ValueId y) {
    trial.builder().output(y);
    trial.compile();
    trial.run_every_size();
    trial.run_mixed_batches(); // its first sequence gets a used page, and must begin at zero

    // A copy taken while a step is in flight follows that step, and then goes its own way.
    Sequence parent;
    trial.submit(trial.step({{&parent, 11}}));
    Sequence child = trial.fork(parent);
    trial.submit(trial.step({{&parent, 1}}));
    trial.wait();
    trial.wait();
    trial.run(trial.step({{&child, 2}, {&parent, 1}}));
}

// Drafts of each length are taken back by each number of tokens, beside a prompt and a sequence
// that wants no history. The step after that shows whether the state was right.
void run_with_history(Trial &trial, ValueId y) {
    trial.builder().keep_history();
    trial.builder().output(y);
    trial.compile();
    Sequence drafted;
    Sequence second;
    Sequence plain;
    Sequence prompt;
    for (uint32_t tokens = 2; tokens <= BP_MAX_HISTORY + 1; ++tokens) {
        for (uint32_t back = 0; back < tokens; back += tokens < 5 ? 1 : 3) {
            trial.run(trial.step({{&drafted, tokens, true}}));
            trial.rewind(drafted, tokens - 1 - back);
        }
        trial.run(trial.step(
            {{&plain, tokens}, {&second, 3, true}, {&prompt, 19}, {&drafted, tokens, true}}));
        trial.rewind(second, 2);
        trial.rewind(drafted, 1);
    }
    trial.run(trial.step({{&drafted, 1}, {&second, 1}, {&plain, 1}}));
}

void add_history_cases(Cases &cases) {
    for (const uint32_t dilation : {1, 3}) {
        cases.add(fmt::format("causal_convolution with history, {} apart", dilation),
                  [=](Trial &trial) {
                      const ValueId x = trial.builder().input(300);
                      run_with_history(trial, convolve(trial, x, 4, {BP_NONE, {}, dilation}));
                  });
    }
    const auto add_delta = [&](const std::string &name, DeltaShape shape) {
        cases.add(name, [=](Trial &trial) {
            run_with_history(trial, delta_rule(trial, trial.builder().input(shape.width()), shape));
        });
    };
    add_delta("gated_delta_rule with history", {1, 2, 20, 37});
    add_delta("gated_delta_rule with history, 36 heads", {2, 36, 20, 70});
    cases.add("selective_scan with history",
              [](Trial &trial) { run_with_history(trial, scan_of_inputs(trial, {1, 2, 21, 20})); });
}

void add_general_convolution_cases(Cases &cases) {
    struct Convolution {
        uint32_t taps;
        uint32_t width;
        uint32_t dilation;
        bool is_biased;
        uint32_t function;
    };
    constexpr Convolution shapes[] = {{4, 1027, 1, true, BP_ACTIVATION_SILU},
                                      {2, 7, 1, true, BP_NONE},
                                      {4, 172, 3, false, BP_ACTIVATION_SILU},
                                      {2, 64, 32, false, BP_NONE},
                                      {BP_MAX_TAPS, 300, 4, true, BP_ACTIVATION_GELU}};
    for (const Convolution &shape : shapes) {
        cases.add(
            fmt::format("causal_convolution {} taps {} apart, width {}{}", shape.taps,
                        shape.dilation, shape.width, shape.is_biased ? ", biased" : ""),
            [=](Trial &trial) {
                const WeightId biases = shape.is_biased ? trial.bias(shape.width) : WeightId();
                run_recurrent(trial, convolve(trial, trial.builder().input(shape.width), shape.taps,
                                              {shape.function, biases, shape.dilation}));
            });
    }
}

// As in Mamba-2: one matmul gives the gate, the input of the convolution and the steps.
void check_mamba_layer(Trial &trial, const ScanShape &shape) {
    GraphBuilder &g = trial.builder();
    const uint32_t inner = shape.heads * shape.head_size;
    const ValueId all =
        g.matmul(g.input(64), trial.matrix(BP_TYPE_F16, 64, inner + shape.width() + shape.heads));
    const ValueId mixed = convolve(trial, g.slice(all, inner, shape.width()), 4,
                                   {BP_ACTIVATION_SILU, trial.bias(shape.width())});
    const ValueId y = scan(trial, mixed, g.slice(all, inner + shape.width(), shape.heads), shape);
    const ValueId gated = g.gated_activation(g.slice(all, 0, inner), y, BP_ACTIVATION_SILU);
    const ValueId normed = g.group_rms_norm(gated, trial.gain(inner), inner / shape.groups, 1e-5F);
    run_recurrent(trial, g.matmul(normed, trial.matrix(BP_TYPE_F16, inner, 64)));
}

void add_scan_cases(Cases &cases) {
    constexpr ScanShape shapes[] = {{1, 1, 3, 4},    {2, 6, 37, 20},  {4, 4, 16, 16, 0.7F},
                                    {2, 8, 64, 128}, {1, 4, 80, 128}, {1, 3, 128, 256},
                                    {1, 6, 32, 64}};
    for (const ScanShape &shape : shapes) {
        cases.add(fmt::format("selective_scan {} heads in {} groups, {} x {}{}", shape.heads,
                              shape.groups, shape.head_size, shape.state_size,
                              shape.least_step > 0 ? ", with a least step" : ""),
                  [=](Trial &trial) { run_recurrent(trial, scan_of_inputs(trial, shape)); });
    }

    // Steps range from those that leave the state alone to those that overflow exp.
    constexpr ScanShape layer = {2, 8, 32, 32};
    cases.add("selective_scan large and small steps", [=](Trial &trial) {
        trial.adjust_steps(
            [](Step &step) { std::ranges::for_each(step.inputs[1], [](float &x) { x *= 40; }); });
        run_recurrent(trial, scan_of_inputs(trial, layer));
    });
    for (const float size : {0x1p20F, 0x1p-20F}) {
        cases.add(fmt::format("range selective_scan, {} inputs", size > 1 ? "large" : "small"),
                  [=](Trial &trial) {
                      trial.adjust_steps([=](Step &step) {
                          std::ranges::for_each(step.inputs[0], [=](float &x) { x *= size; });
                      });
                      run_recurrent(trial, scan_of_inputs(trial, layer));
                  });
    }
    cases.add("chain selective_scan layer",
              [](Trial &trial) { check_mamba_layer(trial, {2, 4, 64, 128}); });
}

} // namespace

void add_recurrent_cases(Cases &cases) {
    add_general_convolution_cases(cases);
    add_scan_cases(cases);
    add_history_cases(cases);

    constexpr std::pair<uint32_t, uint32_t> convolutions[] = {
        {2, 7}, {3, 172}, {4, 1027}, {BP_MAX_TAPS, 64}};
    for (const auto &shape : convolutions) {
        for (const uint32_t function : {BP_NONE, uint32_t{BP_ACTIVATION_SILU}}) {
            cases.add(fmt::format("causal_convolution {} taps, width {}{}", shape.first,
                                  shape.second, function == BP_NONE ? "" : ", silu"),
                      [=](Trial &trial) {
                          const ValueId x = trial.builder().input(shape.second);
                          run_recurrent(trial, convolve(trial, x, shape.first, {function}));
                      });
        }
    }

    constexpr DeltaShape shapes[] = {{1, 1, 8, 8},
                                     {2, 6, 20, 37},
                                     {2, 6, 16, 16, BP_HEADS_TILED},
                                     {4, 4, 64, 32},
                                     {2, 4, 128, 128, BP_HEADS_TILED}};
    for (const DeltaShape &shape : shapes) {
        cases.add(fmt::format("gated_delta_rule {} heads on {}{}, {} x {}", shape.heads,
                              shape.key_heads, shape.order == BP_HEADS_TILED ? " tiled" : "",
                              shape.key_size, shape.value_size),
                  [=](Trial &trial) {
                      const ValueId x = trial.builder().input(shape.width());
                      run_recurrent(trial, delta_rule(trial, x, shape));
                  });
    }

    constexpr DeltaShape layer = {2, 4, 32, 32};
    // Keys that are nearly the same make the tokens of a chunk depend strongly on each other.
    cases.add("gated_delta_rule similar keys and large gates", [=](Trial &trial) {
        GraphBuilder &g = trial.builder();
        g.output(delta_rule(trial, g.input(layer.width()), layer));
        trial.compile();
        trial.run_every_size([](Step &step) {
            std::ranges::for_each(step.inputs[0], [](float &x) { x += 3; });
            std::ranges::for_each(step.inputs[1], [](float &x) { x *= 40; });
            std::ranges::for_each(step.inputs[2], [](float &x) { x += 4; });
        });
    });
    for (const float size : {0x1p20F, 0x1p-20F}) {
        cases.add(fmt::format("range delta rule, {} values", size > 1 ? "large" : "small"),
                  [=](Trial &trial) {
                      GraphBuilder &g = trial.builder();
                      g.output(delta_rule(trial, g.input(layer.width()), layer));
                      trial.compile();
                      trial.run_every_size([&](Step &step) {
                          for (size_t i = 0; i < step.inputs[0].size(); ++i) {
                              const bool is_value =
                                  i % layer.width() >= size_t{2} * layer.key_heads * layer.key_size;
                              step.inputs[0][i] *= is_value ? size : 1;
                          }
                      });
                  });
    }
    cases.add("chain recurrent layer", [=](Trial &trial) {
        GraphBuilder &g = trial.builder();
        const ValueId x = g.input(64);
        const ValueId mixed = g.matmul(x, trial.matrix(BP_TYPE_F16, 64, layer.width()));
        const ValueId y = delta_rule(trial, convolve(trial, mixed, 4, {BP_ACTIVATION_SILU}), layer);
        const ValueId gate = g.matmul(x, trial.matrix(BP_TYPE_F16, 64, g.width(y)));
        const ValueId normed = g.rms_norm(y, trial.gain(layer.value_size), 1e-6F);
        run_recurrent(trial, g.gated_activation(gate, normed, BP_ACTIVATION_SILU));
    });
}

} // namespace backplane::check
