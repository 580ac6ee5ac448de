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

ValueId convolve(Trial &trial, ValueId x, uint32_t taps, uint32_t function) {
    const uint32_t width = trial.builder().width(x);
    const WeightId weights = trial.matrix(BP_TYPE_F32, taps, width);
    return trial.builder().causal_convolution(x, weights, trial.state(taps - 1, width), {function});
}

// The heads range from those that remember hundreds of tokens to those that forget at once.
ValueId delta_rule(Trial &trial, ValueId x, const DeltaShape &shape) {
    std::vector<float> rates(shape.heads);
    for (uint32_t head = 0; head < shape.heads; ++head) {
        rates[head] = -0.003F * std::pow(20.0F, static_cast<float>(head % 4));
    }
    GraphBuilder &g = trial.builder();
    const ValueId steps = g.input(shape.heads);
    const ValueId strengths = g.input(shape.heads);
    return g.gated_delta_rule(x, steps, strengths,
                              trial.state(shape.heads, shape.key_size * shape.value_size),
                              {.key_heads = shape.key_heads,
                               .key_size = shape.key_size,
                               .order = shape.order,
                               .epsilon = 1e-6F,
                               .decay_rates = trial.vector(rates),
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

} // namespace

void add_recurrent_cases(Cases &cases) {
    constexpr std::pair<uint32_t, uint32_t> convolutions[] = {
        {2, 7}, {3, 172}, {4, 1027}, {BP_MAX_TAPS, 64}};
    for (const auto &shape : convolutions) {
        for (const uint32_t function : {BP_NONE, uint32_t{BP_ACTIVATION_SILU}}) {
            cases.add(fmt::format("causal_convolution {} taps, width {}{}", shape.first,
                                  shape.second, function == BP_NONE ? "" : ", silu"),
                      [=](Trial &trial) {
                          const ValueId x = trial.builder().input(shape.second);
                          run_recurrent(trial, convolve(trial, x, shape.first, function));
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
        const ValueId y = delta_rule(trial, convolve(trial, mixed, 4, BP_ACTIVATION_SILU), layer);
        const ValueId gate = g.matmul(x, trial.matrix(BP_TYPE_F16, 64, g.width(y)));
        const ValueId normed = g.rms_norm(y, trial.gain(layer.value_size), 1e-6F);
        run_recurrent(trial, g.gated_activation(gate, normed, BP_ACTIVATION_SILU));
    });
}

} // namespace backplane::check
