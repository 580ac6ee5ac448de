// Activations and weights far outside the range of f16. A model is the same when one matrix is
// multiplied by a power of two and the next is divided by it, and published models do reach such
// sizes.
#include <fmt/core.h>

#include "cases.hpp"

namespace backplane::check {
namespace {

constexpr uint32_t range_width = 256;
constexpr float range_epsilon = 1e-5F;

// How much larger than usual the hidden activations of a network are, and what its last matrix
// multiplies them by.
struct Gains {
    float up;
    float down;
};

using formats::has_wide_range;

// The weights themselves pass 65,504 wherever their type can hold that.
Gains large_gains(bp_type type) {
    // An offset, or the only scale of very few levels, is as large as the weights are.
    const formats::Format format = formats::format_of(type);
    const bool is_bound_by_f16 = type == BP_TYPE_F16 ||
                                 format.scaling == formats::Scaling::kAffine ||
                                 (format.scaling == formats::Scaling::kHalf && format.bits <= 2);
    const float up = is_bound_by_f16 ? 0x1p17F : 0x1p20F;
    return {up, has_wide_range(type) ? 1 / up : 1};
}

WeightId square_matrix(Trial &trial, bp_type type, float gain = 1, uint32_t experts = 1) {
    return trial.matrix(type, range_width, range_width, {.depth = experts, .gain = gain});
}

void finish_range_case(Trial &trial, ValueId y) {
    trial.builder().output(y);
    trial.compile();
    trial.run_every_size();
}

// No one scale suits two neighbouring rows.
void check_row_sizes(Trial &trial, bp_type type, uint32_t columns) {
    GraphBuilder &g = trial.builder();
    g.output(g.matmul(g.input(columns), trial.matrix(type, columns, 40)));
    trial.compile();
    trial.run_every_size([&](Step &step) {
        constexpr float sizes[] = {0x1p18F, 0x1p-24F, 1, 0x1p36F, 0};
        for (size_t i = 0; i < step.inputs[0].size(); ++i) {
            step.inputs[0][i] *= sizes[i / columns % std::size(sizes)];
        }
    });
}

void check_gated_network(Trial &trial, bp_type type, Gains gains) {
    GraphBuilder &g = trial.builder();
    const ValueId x = g.input(range_width);
    const ValueId h = g.rms_norm(x, trial.gain(range_width), range_epsilon);
    const ValueId gate = g.matmul(h, square_matrix(trial, type));
    const ValueId up = g.matmul(h, square_matrix(trial, type, gains.up));
    const ValueId hidden = g.gated_activation(gate, up, BP_ACTIVATION_SILU);
    finish_range_case(trial, g.add(x, g.matmul(hidden, square_matrix(trial, type, gains.down))));
}

void check_expert_network(Trial &trial, bp_type type, Gains gains) {
    constexpr uint32_t experts = 3;
    GraphBuilder &g = trial.builder();
    const ValueId routing = g.route_experts(g.input(experts), {2});
    const ValueId x = g.input(range_width);
    const ValueId gate = g.expert_matmul(x, routing, square_matrix(trial, type, 1, experts));
    const ValueId up = g.expert_matmul(x, routing, square_matrix(trial, type, gains.up, experts));
    const ValueId hidden = g.gated_activation(gate, up, BP_ACTIVATION_SILU);
    finish_range_case(
        trial, g.expert_sum(hidden, routing, square_matrix(trial, type, gains.down, experts)));
}

// The size comes from a norm's gain or bias, or from the bias of a matmul.
void check_large_vectors(Trial &trial, bp_type type, bool centres) {
    const auto large = [&](float size) {
        return trial.vector(trial.random().normal(range_width, 0, size));
    };
    GraphBuilder &g = trial.builder();
    const ValueId x = g.input(range_width);
    const WeightId last = large(0x1p20F);
    const ValueId h = centres ? g.layer_norm(x, trial.gain(range_width), last, range_epsilon)
                              : g.rms_norm(x, last, range_epsilon);
    const WeightId matrix = square_matrix(trial, type);
    const ValueId up = g.matmul(h, matrix, centres ? large(0x1p34F) : WeightId());
    const ValueId hidden = g.activation(up, BP_ACTIVATION_GELU_TANH);
    finish_range_case(trial, g.matmul(hidden, square_matrix(trial, type)));
}

// Each matmul follows the last with no norm between, and an element-wise operation makes the first
// input.
void check_growing_chain(Trial &trial, bp_type type, uint32_t columns) {
    GraphBuilder &g = trial.builder();
    ValueId x =
        g.matmul(g.scale(g.input(columns), 0x1p18F), trial.matrix(type, columns, range_width));
    for (int i = 0; i < 2; ++i) {
        x = g.matmul(x, square_matrix(trial, type, 0x1p10F));
    }
    finish_range_case(trial, x);
}

// The table is read as it is stored for the matmul.
void check_scaled_table(Trial &trial, bp_type type, float gain) {
    GraphBuilder &g = trial.builder();
    const WeightId table = square_matrix(trial, type, gain);
    g.output(g.embed(table));
    finish_range_case(trial, g.matmul(g.input(range_width), table));
}

} // namespace

void add_range_cases(Cases &cases) {
    const auto add = [&](const char *what, bp_type type, auto check, auto argument) {
        cases.add(fmt::format("range {}, {}", type_name(type), what),
                  [=](Trial &trial) { check(trial, type, argument); });
    };
    for (const bp_type type : weight_types) {
        add("large activations", type, check_gated_network, large_gains(type));
        if (has_wide_range(type)) {
            add("small activations", type, check_gated_network, Gains{0x1p-20F, 0x1p20F});
        }
    }
    for (const bp_type type : {BP_TYPE_BF16, BP_TYPE_Q4_K, BP_TYPE_MXFP4}) {
        add("large activations of experts", type, check_expert_network, large_gains(type));
        add("large table", type, check_scaled_table, large_gains(type).up);
    }
    for (const bp_type type : {BP_TYPE_F16, BP_TYPE_Q8_0}) {
        add("rows of all sizes", type, check_row_sizes, range_width);
        add("large gains", type, check_large_vectors, false);
        add("large biases", type, check_large_vectors, true);
        add("growing chain", type, check_growing_chain, range_width);
    }
    add("long rows of all sizes", BP_TYPE_Q4_0, check_row_sizes, 16544);
    add("growing chain of long rows", BP_TYPE_Q4_0, check_growing_chain, 4224);
}

} // namespace backplane::check
